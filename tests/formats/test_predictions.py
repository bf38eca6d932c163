import json
import math
import struct
import tracemalloc
import zipfile
from dataclasses import replace

import pytest
import torch
from tests.metrics.scenes import proposed, random_scenes

from densecap3d.formats.predictions import CORNERS, MatchedCaptions, read_predictions, write_submission
from densecap3d.structures.errors import InputError

ENTRY = {
    "caption": "sos a chair eos",
    "box": CORNERS.tolist(),
    "sem_prob": [0.05] * 18,
    "obj_prob": [0.2, 0.8],
}


def read(tmp_path, content):
    path = tmp_path / "pred.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")
    return read_predictions(path)


@pytest.mark.parametrize("seed", range(3))
def test_a_submission_holds_the_kept_proposals(tmp_path, seed):
    ((proposals, _),) = random_scenes(1, seed)[1].values()
    kept, captions = torch.arange(8) % 3 == seed % 2, ["a chair .", "", "é ||| eos"]
    proposals = replace(proposals, size=proposals.center.abs() + 0.1, kept=kept, captions=captions)
    write_submission(tmp_path / "out.zip", {"full": proposals})
    scenes = read_predictions(tmp_path / "out.zip").scenes
    for name in ("center", "size", "objectness", "class_prob"):
        torch.testing.assert_close(getattr(scenes["full"], name).float(), getattr(proposals, name)[kept])
    assert scenes["full"].captions == captions


def test_a_cut_drops_boxes_but_leaves_no_scan_empty(tmp_path):
    def scene(*objectness):
        return proposed([0, 3, 6], objectness=torch.tensor(objectness), captions=["a", "b", "c"])

    scenes = {"sure": scene(0.5, 0.25, 0.75), "unsure": scene(0.125, 0.25, 0.25), "empty": proposed([])}
    write_submission(tmp_path / "out.zip", scenes, cut=0.5)
    written = read_predictions(tmp_path / "out.zip").scenes
    assert {name: one.captions for name, one in written.items()} == {
        "sure": ["a", "c"],
        "unsure": ["b"],
        "empty": [""],
    }
    assert written["empty"].objectness.tolist() == [0]


def test_only_the_benchmarks_classes_are_written(tmp_path):
    with pytest.raises(InputError, match="18 classes, but the model has 3"):
        write_submission(
            tmp_path / "out.zip", {"s": proposed([0], class_prob=torch.ones(1, 3), captions=["a"])}
        )


def test_read_verbatim_captions_stay_and_corners_must_be_in_order(tmp_path):
    path = tmp_path / "pred.json"
    path.write_text(json.dumps({"s": [ENTRY, ENTRY | {"caption": "A chair.", "box": ENTRY["box"][::-1]}]}))
    assert read_predictions(path, verbatim=True).scenes["s"].captions == ["sos a chair eos", "A chair."]
    path.write_text(json.dumps({"s": [ENTRY, ENTRY | {"box": sorted(ENTRY["box"])}]}))
    with pytest.raises(InputError, match="box 2: the benchmark would misjudge"):
        read_predictions(path, verbatim=True)


def test_the_zip_is_laid_out_as_the_benchmark_expects(tmp_path):
    write_submission(tmp_path / "out.zip", {"s": proposed([0], captions=["a chair"])})
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        (entry,) = json.loads(archive.read("pred.json"))["s"]
    footprint = [[0.5, 5.5], [0.5, 4.5], [-0.5, 4.5], [-0.5, 5.5]]
    assert entry["box"] == [[*corner, z] for z in (0.5, -0.5) for corner in footprint]
    assert (entry["caption"], entry["obj_prob"]) == ("sos a chair eos", pytest.approx([0.1, 0.9]))


def test_corners_may_come_in_any_order_and_other_fields_are_noted(tmp_path):
    submission = read(tmp_path, {"s": [ENTRY | {"box": ENTRY["box"][::-1], "caption": "a chair", "id": 3}]})
    assert submission.scenes["s"].size.tolist() == [[2, 2, 2]]
    assert (submission.scenes["s"].captions, submission.unknown_fields) == (["a chair"], {"id"})


def test_matched_captions_lose_their_markers_and_stray_keys(tmp_path):
    content = {
        "s|1|chair": ["sos a  chair eos"],
        "s|1": ["sos other eos"],
        "s|2|bed": "a\nbed",
        "s|3|x": ["sos  eos"],
        "s|4|x": [],
    }
    expected = {("s", 1): "a  chair", ("s", 2): "a bed", ("s", 3): "", ("s", 4): ""}
    assert read(tmp_path, content) == MatchedCaptions(expected, stray_keys=1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"s": [', "not valid JSON"),
        ('{"s": [], "s": []}', "appears twice"),
        ([], "expected boxes by scan id"),
        ({"s": {}}, "list of boxes"),
        ({"s": [3]}, "box 1: expected a record"),
        ({"s": [0] * 10_001}, "limit"),
        (
            {"s": [ENTRY, ENTRY | {"box": [[math.nan] * 3] * 8}]},
            "box 2: box holds a value that is not finite",
        ),
        ({"s": [ENTRY | {"box": [0, 0, 0, 1, 1, 1]}]}, "8 x 3"),
        (
            {"s": [ENTRY | {"box": (CORNERS @ [[1, 0.3, 0], [-0.3, 1, 0], [0, 0, 1]]).tolist()}]},
            "axis-aligned",
        ),
        ({"s": [ENTRY | {"obj_prob": [-2.0, 3.0]}]}, "probabilities"),
        ({"s": [ENTRY | {"caption": None}]}, "caption is missing"),
        ({"s": [ENTRY | {"caption": "a " * 1001}]}, "limit"),
        ({"s|1|a": ["one", "two"]}, "2 captions"),
        ({"s|1|a": "one", "s|1|b": "two"}, "different caption"),
        ({"s|a": "one"}, "no key has the form"),
        ({"s|1": {"gt": ["one"]}}, "caption is missing"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=f"pred.json.*{message}"):
        read(tmp_path, content)


def test_zips_from_a_file_manager_are_read_and_broken_ones_refused(tmp_path):
    path = tmp_path / "pred.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("run/pred.json", json.dumps({"s": [ENTRY]}))
        archive.writestr("__MACOSX/run/._pred.json", b"\0")
    assert read_predictions(path).scenes["s"].captions == ["a chair"]
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="not a readable zip"):
        read_predictions(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_that_understates_its_size_is_not_unpacked(tmp_path, method):
    path, size = tmp_path / "pred.zip", 2**23
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("pred.json", b" " * size)
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", size), struct.pack("<I", 100)))
    tracemalloc.start()
    with pytest.raises(InputError, match=r"pred\.zip: not (a readable zip|packed with)"):
        read_predictions(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 8
