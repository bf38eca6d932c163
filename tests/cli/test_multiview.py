import h5py
import numpy as np
import pytest
from tests.formats.exports import export
from tests.multiview import recordings
from tests.multiview.recordings import ALIGNMENT, FRAMES, LOST, write_arrays, write_folder, write_sens
from xxhash import xxh3_128_hexdigest

from densecap3d import read_scan
from densecap3d.cli.main import main
from densecap3d.multiview import scan_features, write_features

FIRST, SECOND, THIRD = (f"scene000{number}_00" for number in range(3))
pytestmark = pytest.mark.filterwarnings("ignore:.*the frames see only")


@pytest.fixture
def multiview(tmp_path, monkeypatch, capsys):
    """Runs the command among three scans, of which two have frames. Gives its exit status and its words."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate((FIRST, SECOND, THIRD)):
        write_arrays(tmp_path / "data", name, seed)
    write_folder(tmp_path / "frames" / FIRST, [*FRAMES[:2], (*FRAMES[2][:2], LOST)])
    write_sens(tmp_path / "frames" / SECOND / f"{SECOND}.sens")
    recordings.write_weights(tmp_path / "enet.pth")

    def run(more=""):
        try:
            main(f"multiview --scans data --frames frames --out a.hdf5 --weights enet.pth {more}".split())
        except SystemExit as stop:
            return stop.code, "".join(capsys.readouterr())
        return 0, "".join(capsys.readouterr())

    return run


def assert_features(dataset, source, frames):
    np.testing.assert_array_equal(dataset[:], scan_features(source, frames, "enet.pth"), strict=True)
    assert dataset.attrs["points_xxh3"] == xxh3_128_hexdigest(read_scan(source).xyz.tobytes())


def test_the_file_has_each_scan_that_has_frames(multiview):
    status, words = multiview()
    assert status == 0
    assert f"{FIRST}: 2 frames see" in words and "1 more have lost poses" in words
    assert f"no frames of 1 of the scans, such as {THIRD}" in words
    with h5py.File("a.hdf5", "r", libver="latest") as file:
        assert list(file) == [FIRST, SECOND]
        for name in file:
            assert_features(file[name], f"data/{name}_aligned_vert.npy", "frames")


def test_raw_scannet_with_its_sens_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sens = write_sens(tmp_path / "scans" / FIRST / f"{FIRST}.sens")
    mesh = export(tmp_path / "cloud.ply", recordings.wall_points(), None)
    mesh.rename(sens.with_name(f"{FIRST}_vh_clean_2.ply"))
    sens.with_suffix(".txt").write_text("axisAlignment = " + " ".join(map(str, ALIGNMENT.ravel())))
    shares = []
    write_features(".", ".", "a.hdf5", recordings.write_weights("enet.pth"), advance=shares.append)
    assert shares == pytest.approx([2 / 3, 1 / 3])
    with h5py.File("a.hdf5") as file:
        assert_features(file[FIRST], sens.parent, sens)


def test_a_later_run_makes_only_what_failed_or_changed(multiview, tmp_path):
    (tmp_path / "frames" / FIRST / "depth/20.png").write_bytes(b"cut")
    status, words = multiview()
    assert status == 2 and "1 of 2 scans failed" in words and "frame 20 is cut short" in words
    write_folder(tmp_path / "frames" / FIRST)
    assert "made: 1; kept from before: 1" in multiview()[1]
    changed = write_arrays(tmp_path / "data", SECOND, seed=9)
    assert "made: 1; kept from before: 1" in multiview()[1]
    with h5py.File("a.hdf5") as file:
        assert_features(file[SECOND], changed, "frames")
    assert "made: 2; kept from before: 0" in multiview("--every 2")[1]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--frames data", "data: holds no frames of these scans"),
        ("--scans nowhere", "nowhere: no such folder"),
        ("--out enet.pth", "did not write it"),
        ("--out frames", "did not write it"),
        ("--weights absent.pth", "absent.pth: no such file"),
        ("--device tpu", "no device 'tpu'"),
        ("--every 0", "1 or more"),
    ],
)
def test_a_mistake_is_one_message_and_changes_nothing(multiview, tmp_path, more, cause):
    before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    status, words = multiview(more)
    assert status == 2 and cause in words
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == before
