import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from tests import tiny
from tests.data import npz_rooms
from tests.data.copies import VAL_SCENE, edit_json, export_arrays, scan_file
from tests.data.folders import write_generated_folder
from tests.viz.samples import page_data

from densecap3d.cli.main import main
from densecap3d.formats.evidence import read_evidence, write_evidence
from densecap3d.formats.predictions import read_predictions
from densecap3d.formats.scans import read_scan
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.prose import sentence


@pytest.fixture(scope="module")
def trained(rooms, tmp_path_factory):
    """A run whose captions are scored on the true boxes, since it finds none."""
    folder = tmp_path_factory.mktemp("trained")
    return tiny.run([*tiny.fit_args("bica", rooms, folder, (0, 1, 0)), "--evaluation.boxes=truth"], folder)


@pytest.fixture(autouse=True)
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(trained, "run"))


@pytest.fixture
def refused(capsys):
    def refused(*args):
        message = tiny.refused(["review", "--html=refused.html", *args], capsys)
        assert not Path("refused.html").exists()
        return message

    return refused


def review(*args):
    main(["review", "--html=x.html", *map(str, args)])
    return page_data(Path("x.html"))


def check(data, evidence, run=0):
    """The page has each object of the first seed, with its class, its texts and its box on its true one."""
    shown = {(scan["name"], one["id"]): (scan, one) for scan in data["scans"] for one in scan["objects"]}
    rows = [row for row in read_evidence(evidence) if row.seed == 0]
    assert len(shown) == len(rows) > 0
    for row in rows:
        scan, one = shown[row.scene_id, row.object_id]
        result, (true,) = one["results"][run], (box for box in scan["truth"] if box["id"] == row.object_id)
        assert true["label"] == row.label and one["references"] == list(map(sentence, row.references))
        assert (result["text"], result["cider"]) == (sentence(row.caption), row.scores["cider@0.5"])
        np.testing.assert_allclose(result["corners"], true["corners"], atol=1e-4)
        np.testing.assert_allclose(
            np.ptp(true["corners"], axis=0) * scan["metres"], row.true_box[3:], atol=1e-3
        )


def configure(run, **data):
    edit_json(run / "results.json", lambda results: results["config"]["data"].update(data))


def fit_on(rooms, *data):
    args = [arg for arg in tiny.fit_args("bica", rooms, Path(), (0, 1, 0)) if str(rooms) not in arg]
    return tiny.run([*args, "--evaluation.boxes=truth", *data], Path())


def test_from_fit_to_the_table_and_the_page(trained, rooms, capsys):
    def then(command, *args):
        weights = f"--ckpt_path={trained}/checkpoints/best-mle.ckpt"
        return tiny.run([command, weights, *tiny.data_args(rooms, Path()), *args], Path())

    again = then("validate", "--data.eval_seeds=2")
    first = [row for row in read_evidence(again / "results.evidence.csv") if row.seed == 0]
    assert first == list(read_evidence(trained / "results.evidence.csv"))
    assert np.mean([row.scores["cider@0.5"] for row in first]) == pytest.approx(
        tiny.results(trained)["cider@0.5"], abs=1e-3
    )
    capsys.readouterr()
    main(["compare", str(trained), str(again)])
    assert "true boxes" in (table := capsys.readouterr().out) and "data.eval_seeds" in table
    data = review(trained, f"Twice={again}")
    assert data["runs"][0].endswith(trained.name) and data["runs"][1] == "Twice"
    check(data, again / "results.evidence.csv", run=1)
    assert "first of 2 evaluation seeds" in data["notes"][0]

    # The submission of the validation scans, scored by `score`, has the validation's own objects.
    submission = then("predict") / "submission.zip"
    truth = [f"--scans={rooms / 'scannet'}", f"--annotations={rooms / 'scanrefer'}"]
    main(["score", str(submission), *truth, "--no-meteor", "--protocol=strict", "--out=scores.json"])
    check(review("scores.json", truth[0]), trained / "results.evidence.csv")
    assert review("scores.json", "run")["notes"] == ["The protocols differ: strict and vote2cap."]

    detected = [then("predict", "--evaluation.boxes=null", f"--evaluation.cut={cut}") for cut in (0, 1)]
    every, best = (read_predictions(one / "submission.zip").scenes[VAL_SCENE] for one in detected)
    assert len(best.captions) == 1 < len(every.captions) and best.objectness[0] == every.objectness.max()


def test_a_run_that_is_still_training_has_its_latest_validation(run):
    (run / "results.json").unlink()
    (run / "results.evidence.csv").unlink()
    data = review(run / "latest.evidence.csv")
    check(data, run / "latest.evidence.csv")
    assert not Path("cache").exists()  # the run's own is used
    only = review(run / "latest.evidence.csv", "--only", VAL_SCENE)
    assert only["scans"] == data["scans"][:1] != data["scans"]


def test_the_data_may_have_moved_and_become_arrays(run, rooms, refused):
    configure(run, scans="gone", annotations="gone", cache="gone/cache")
    assert "gone: no such folder" in refused(run)
    arrays = export_arrays(rooms, Path("arrays"), "scene000[19]_00")
    data = review(run, "--scans", arrays, "--annotations", rooms / "scanrefer", "--cache", "mine")
    check(data, run / "results.evidence.csv")
    assert any(Path("mine").rglob("*.h5")) and not Path("cache").exists()


def test_objects_are_called_what_the_captions_file_calls_them(run, rooms, refused):
    copy = shutil.copytree(rooms / "scanrefer", Path("renamed"))
    edit_json(
        copy / "ScanRefer_filtered_val.json",
        lambda notes: [note.update(object_name="my_thing") for note in notes],
    )
    table = shutil.copy(run / "results.evidence.csv", "table.evidence.csv")
    scans = f"--scans={rooms / 'scannet'}"
    for path in (run, table):
        scan = review(path, scans, "--annotations=renamed")["scans"][0]
        described = {one["id"] for one in scan["objects"]}
        assert {box["name"] for box in scan["truth"] if box["id"] in described} == {"my thing"}
    assert "has no caption of" in refused(table, scans, "--annotations=renamed/ScanRefer_filtered_train.json")


def test_a_plain_folder_with_classes_of_its_own(rooms):
    folder = write_generated_folder(rooms, Path("plain"))
    run = fit_on(rooms, f"--data.scans={folder}", "--data.classes=[seat, others]")
    check(data := review(run), run / "results.evidence.csv")
    assert {box["label"] for box in data["scans"][0]["truth"]} == {"seat", "others"}


def test_a_source_is_imported_only_when_the_user_says_so(rooms, monkeypatch, refused):
    for split in ("train", "val"):
        scan = read_scan(rooms / "scannet/scans" / VAL_SCENE)
        Path(split).mkdir()
        captions = [f"A {CLASSES[label]}." for label in scan.objects.label]
        np.savez(f"{split}/a", xyz=scan.xyz, rgb=scan.rgb, caption=captions, **vars(scan.objects))
    classes = [name.upper() for name in CLASSES]
    source = {"class_path": "tests.data.npz_rooms.NpzRooms", "init_args": {"root": ".", "classes": classes}}
    run = fit_on(rooms, f"--data.source={json.dumps(source)}")

    edit_json(run / "results.json", lambda r: r["config"]["data"]["source"].update(class_path="own.NpzRooms"))
    shutil.copy(npz_rooms.__file__, "own.py")
    monkeypatch.syspath_prepend(Path.cwd())
    assert "--import MODULE" in refused(run) and "own" not in sys.modules
    check(review(run, "--import", "own"), run / "results.evidence.csv")


@pytest.mark.parametrize("cache", ["named/absent", "named"])
def test_results_get_no_folder_created(run, cache):
    Path("named").mkdir()
    configure(run, cache=cache)
    review(run)
    assert not any(Path("named").iterdir()) and Path("cache").is_dir()


def test_other_scans_are_refused(run, rooms, refused):
    copy = shutil.copytree(rooms, Path("copy"))
    Path("table.evidence.csv").write_bytes((run / "results.evidence.csv").read_bytes())
    scan_file(copy, ".txt", VAL_SCENE).write_text("axisAlignment = " + " ".join(map(str, np.eye(4).flat)))
    for path in (run, "table.evidence.csv"):
        message = refused(path, "--scans=copy/scannet", *["--cache=mine"] * (path == run))
        assert "copy/scannet is not the data" in message and f"{VAL_SCENE} has another true box" in message
    shutil.rmtree(copy / "scannet/scans" / VAL_SCENE)
    assert f"{VAL_SCENE} is missing" in refused("table.evidence.csv", "--scans=copy/scannet")
    edit_json(copy / "scanrefer/ScanRefer_filtered_val.json", lambda notes: notes[0]["token"].insert(0, "x"))
    assert "has other captions" in refused(run, "--annotations=copy/scanrefer")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"object_id": 99}, "is only in run"),
        ({"true_box": [1.0] * 6}, "has another true box"),
        ({"references": ["a thing"]}, "has other references"),
        ({"iou": 1, "outcome": "lost"}, "line 6: not a table of evidence: 'lost' is no outcome"),
    ],
)
def test_two_runs_need_the_same_objects(run, refused, change, cause):
    first, *rest = read_evidence(run / "results.evidence.csv")
    write_evidence(Path("other.evidence.csv"), [first._replace(**change), *rest])
    assert cause in refused(run, "other.evidence.csv")


def test_mistakes_are_named(run, refused):
    table = Path(shutil.copy(run / "results.evidence.csv", "table.evidence.csv"))
    assert "nowhere: no such file" in refused("nowhere")
    assert "given twice" in refused(run, run / "results.json")
    assert "no object in attic" in refused(run, "--only", "attic")
    assert "would overwrite" in refused(run, f"--html={run}/results.json")
    assert "give --scans" in refused(table)
    assert "leave out --cache" in refused(table, "--scans=x", "--cache=y")
    assert "Ours has 2 runs" in refused(f"Ours={run},{table}")
    assert "both runs would be called 'run'" in refused(run, f"run={table}")
    table.write_text(table.read_text("utf-8").replace(",1.0,", ",nan,", 1), "utf-8")
    assert "iou is nan" in refused(table)
    for data in ({"scans": 3}, {"source": {}}, {"source": {"class_path": "os.system"}}):
        shutil.copytree(run, "odd", dirs_exist_ok=True)
        configure(Path("odd"), **data)
        assert "odd/results.json: " in refused("odd")
    (run / "results.evidence.csv").unlink()
    assert "results.evidence.csv is missing" in refused(run)
