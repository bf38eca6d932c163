import io

import numpy as np
import pytest
from PIL import Image
from tests.multiview.recordings import FRAMES, LOST, SCANNET, write_folder, write_sens

from densecap3d import InputError
from densecap3d.formats.frames import find_recording, read_recording

SIX = FRAMES * 2  # so that frame 100 must sort after frame 20
EXPORTED = {f"intrinsic/intrinsic_{kind}": SCANNET for kind in ("color", "depth")}
SAMPLED = {f"intrinsics_{kind}": SCANNET for kind in ("color", "depth")}
KINDS = {
    "frames_square": lambda root: write_folder(root / "a", SIX),
    "exported": lambda root: write_folder(root / "a", SIX, cameras=EXPORTED),
    "25k": lambda root: write_folder(root / "a", SIX, "{:06}", SAMPLED),
    "sens": lambda root: write_sens(root / "scans/a/a.sens", SIX),
    "raw sens": lambda root: write_sens(root / "a.sens", SIX, codecs=(0, 0), units=5000),
}


def read_all(path):
    recording = read_recording(path)
    return [recording.read(frame) for frame in recording.frames]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_same_frames(tmp_path, kind):
    path = KINDS[kind](tmp_path)
    assert (find_recording(tmp_path, "a"), find_recording(tmp_path, "b")) == (path, None)
    recording = read_recording(path)
    assert list(recording.intrinsics) == ([] if kind == "frames_square" else ["color", "depth"])
    assert all(np.allclose(matrix, SCANNET) for matrix in recording.intrinsics.values())
    for frame, (png, millimetres, pose) in zip(recording.frames, SIX, strict=True):
        color, depth = recording.read(frame)
        np.testing.assert_array_equal(color, Image.open(io.BytesIO(png)))
        np.testing.assert_allclose(depth / recording.depth_units, millimetres / 1000)
        np.testing.assert_allclose(frame.pose, pose, atol=1e-6)


def test_folders_as_other_systems_leave_them(tmp_path):
    folder = write_folder(tmp_path)
    (folder / "color/._0.png").write_bytes(b"?")
    (folder / "color/Thumbs.db").write_bytes(b"?")
    (folder / "pose/20.txt").write_text(
        "-1.#INF00 -1.#INF -1.#IND -1.#INF\n" * 4, "utf-8-sig", newline="\r\n"
    )
    _, lost, _ = read_recording(folder).frames
    np.testing.assert_array_equal(lost.pose, LOST)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("color/20.png", None, "frame 20 has no file in color/"),
        ("depth/20.png", None, "frame 20 has no file in depth/"),
        ("pose/20.txt", None, "frame 20 has no file in pose/"),
        ("pose/20.txt", b"1 0 0\n0 1 0\n0 0 1\n", r"20\.txt: not a matrix"),
        ("color/20.png", FRAMES[0][0][:300], "frame 20 is cut short"),
        ("depth/20.png", FRAMES[0][0], "frame 20 .*not a 16-bit PNG"),
    ],
    ids=range(6),
)
def test_bad_folders(tmp_path, file, content, cause):
    path = write_folder(tmp_path) / file
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(InputError, match=cause):
        read_all(tmp_path)


def test_bad_sens_files_are_named(tmp_path):
    with pytest.raises(InputError, match="only raw, PNG or JPEG colour with raw or zlib depth"):
        read_all(path := write_sens(tmp_path / "a.sens", codecs=(1, 2)))
    whole, rng = write_sens(path).read_bytes(), np.random.default_rng(0)
    for cut in (0, 100, 310, 350, *rng.integers(len(whole) - 8, size=10)):
        path.write_bytes(whole[:cut])
        with pytest.raises(InputError, match=r"a\.sens: (cut short|not a \.sens)"):
            read_all(path)
    for place in (*range(12), *range(274, 310), *range(374, 420), len(whole) - 20):
        path.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        try:
            assert [depth.shape for _, depth in read_all(path)] == [(60, 80)] * 3
        except InputError as error:
            assert "a.sens" in str(error)
