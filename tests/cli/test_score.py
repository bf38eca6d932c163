import json
from dataclasses import replace

import numpy as np
import pytest
from tests.metrics.scenes import proposed, random_scenes, results_of

from densecap3d.cli.main import main
from densecap3d.formats.predictions import write_submission
from densecap3d.metrics import Evaluator
from densecap3d.structures.classes import NYU40_IDS

DESCRIBED, SCENES = random_scenes(7)
NAMES = list(SCENES)
TRAIN, VAL = NAMES[:4], NAMES[4:]
BOXED = "pred.zip", "--annotations", "scanrefer", "--scans", "boxes"


def captions_of(names):
    return [(*key, tokens) for key, texts in DESCRIBED.items() if key[0] in names for tokens in texts]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "boxes").mkdir()
    (tmp_path / "scanrefer").mkdir()
    for name, (_, objects) in SCENES.items():
        nyu40 = np.array(list(NYU40_IDS.values()))[objects.label]
        np.save(
            f"boxes/{name}_aligned_bbox.npy", np.c_[objects.center, objects.size, nyu40, objects.object_id]
        )
    for split, names in {"train": TRAIN, "val": VAL}.items():
        records = [
            dict(zip(("scene_id", "object_id", "token"), row, strict=True)) for row in captions_of(names)
        ]
        (tmp_path / f"scanrefer/ScanRefer_filtered_{split}.json").write_text(json.dumps(records))
    write_submission(tmp_path / "pred.zip", {name: SCENES[name][0] for name in VAL})
    return tmp_path


@pytest.fixture
def score(folder):
    def run(*args):
        main(["score", "--no-meteor", "--out", "out.json", *args])
        return json.loads((folder / "out.json").read_text())

    return run


@pytest.mark.parametrize(("protocol", "names"), [("vote2cap", VAL), ("scan2cap", VAL), ("strict", TRAIN)])
def test_a_submission_scores_as_in_training(folder, score, protocol, names):
    write_submission(folder / "pred.zip", {name: SCENES[name][0] for name in names})
    evaluator = Evaluator(DESCRIBED, protocol)
    expected = evaluator.score(results_of(evaluator, {name: SCENES[name] for name in names})).scores
    results = score(*BOXED, "--protocol", protocol)
    assert {name: results[name] for name in expected} == pytest.approx(expected)
    assert (results["protocol"], len(results["per_object"])) == (protocol, 2 * 3 * len(names))
    assert not any(results["counts"].values())


def test_missing_empty_and_unknown_scenes_are_counted(folder, score, capsys):
    write_submission(
        folder / "pred.zip", {VAL[0]: SCENES[VAL[0]][0], VAL[1]: proposed([]), "other": proposed([])}
    )
    results = score(*BOXED)
    assert {name for name, count in results["counts"].items() if count == 1} == {
        "missing_scenes",
        "empty_scenes",
        "unknown_scenes",
    }
    assert results["objects"] == 9
    assert {row["scene_id"] for row in results["per_object"] if row["caption"]} == {VAL[0]}
    assert "missing from the predictions, scored as misses: 1" in capsys.readouterr().out


def test_two_files_are_compared(folder, score, capsys):
    write_submission(
        folder / "mute.zip", {name: replace(SCENES[name][0], captions=["it"] * 8) for name in VAL}
    )
    results = score(*BOXED, "--baseline", "mute.zip")
    assert results["comparison"]["cider@0.25"]["difference"] == results["cider@0.25"] > 0
    assert results["baseline"]["map@0.5"] == results["map@0.5"]
    assert "difference" in capsys.readouterr().out


def test_a_corpus_file_is_not_cut_again(folder, score):
    caption = " ".join(["sos", *map(str, range(40)), "eos"])
    (folder / "corpus.json").write_text(json.dumps({"s|1|a": [caption], "s|2|a": ["sos a bed eos"]}))
    (folder / "pred.json").write_text(json.dumps({"s|1|a": [caption], "s|9|a": ["x"], "s|1": ["x"]}))
    results = score("pred.json", "--annotations", "corpus.json", "--protocol", "strict")
    assert (results["rouge"], results["matched"]) == (pytest.approx(50), 1)
    assert results["counts"] == {"missing_objects": 1, "unknown_keys": 2}


def test_nr3d_needs_a_split_and_takes_the_protocols_tokens(folder, score, capsys):
    rows = [
        f'{scene},{target},{" ".join(words)},"{list(words[:-1])}"'
        for scene, target, words in captions_of(NAMES)
    ]
    (folder / "nr3d.csv").write_text("\n".join(["scan_id,target_id,utterance,tokens", *rows, ""]))
    args = "pred.zip", "--annotations", "nr3d.csv", "--scans", "boxes"
    with pytest.raises(SystemExit):
        score(*args)
    assert "--split" in capsys.readouterr().err
    (folder / "list.txt").write_text("\n".join(VAL))
    utterance = score(*args, "--split", "list.txt")
    (folder / "list.txt").rename("scannetv2_val.txt")
    given = score(*args, "--protocol", "scan2cap")
    assert (utterance["tokens"], given["tokens"], given["objects"]) == ("utterance", "given", 9)
    assert given["data_fingerprint"] != utterance["data_fingerprint"] == score(*BOXED)["data_fingerprint"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (BOXED[:3], "--scans"),
        ((*BOXED, "--out", "pred.zip"), "overwrite an input"),
        ((*BOXED, "--out", f"boxes/{VAL[0]}_aligned_bbox.npy"), "a file of a scan"),
        ((*BOXED, "--out", "boxes"), "not a file"),
        ((*BOXED, "--annotations", "scanrefer/ScanRefer_filtered_train.json"), "none of its scenes"),
        ((*BOXED, "--scans", "few.npz"), "few.npz: expected"),
    ],
)
def test_mistakes_end_with_one_message(score, capsys, args, message):
    np.savez("few.npz", other=np.zeros((0, 8)))
    with pytest.raises(SystemExit, match="2"):
        score(*args)
    assert message in capsys.readouterr().err
