import json
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tests.metrics.scenes import random_scenes, results_of

from densecap3d.cli.main import main
from densecap3d.formats.evidence import read_evidence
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


@pytest.mark.parametrize(
    ("protocol", "names"), [("vote2cap", VAL), ("scan2cap", VAL), ("strict", TRAIN), ("benchmark", VAL)]
)
def test_a_submission_scores_as_in_training(folder, score, protocol, names):
    write_submission(folder / "pred.zip", {name: SCENES[name][0] for name in names})
    evaluator = Evaluator(DESCRIBED, protocol)
    expected = evaluator.score(results_of(evaluator, {name: SCENES[name] for name in names}))
    results = score(*BOXED, "--protocol", protocol)
    assert {name: results[name] for name in expected.scores} == pytest.approx(expected.scores)
    assert results["data_fingerprint"] == expected.data_fingerprint
    assert results["lost_cider"] == pytest.approx(expected.lost_cider)
    assert [row[:4] for row in read_evidence(folder / "out.evidence.csv")] == [
        row[:4] for row in expected.evidence
    ]
    assert (results["protocol"], len(results["per_object"])) == (protocol, 2 * 3 * len(names))
    assert not any(results["counts"].values())


def test_missing_empty_and_unknown_scenes_are_counted(folder, score, capsys):
    with zipfile.ZipFile("pred.zip") as archive:
        entries = json.loads(archive.read("pred.json"))[VAL[0]]
    results = score(save("pred.json", {VAL[0]: entries, VAL[1]: [], "other": []}), *BOXED[1:])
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


def as_prose(caption):
    """Tokens as a language model would write them."""
    text = re.sub(r" (?=[.,]|'s)", "", caption.removeprefix("sos").removesuffix("eos").strip()).replace(
        " - ", "-"
    )
    return re.sub(r"(?:^|(?<=\. ))\w", lambda letter: letter[0].upper(), text)


def save(name, content):
    Path(name).write_text(json.dumps(content))
    return name


TEXTS = {1: ["it 's a dark - blue chair . it is old .", "a chair , blue ."], 2: ["a long table .", "a table"]}
CORPUS = {f"s|{number}|x": [f"sos {text} eos" for text in texts] for number, texts in TEXTS.items()}
TOKENS = {key: texts[:1] for key, texts in CORPUS.items()}
WITH_TRUTH = {key: {"pred": texts[:1], "gt": texts} for key, texts in CORPUS.items()}
RECORDS = [
    {"scan_id": "s", "target_id": key, "caption": text} for key, texts in TEXTS.items() for text in texts
]


@pytest.mark.parametrize(
    ("predictions", "annotations", "tokenizer"),
    [
        ({key: as_prose(text) for key, (text,) in TOKENS.items()}, CORPUS, "scanrefer"),
        ({key[:-2]: texts for key, texts in TOKENS.items()}, CORPUS, None),
        (TOKENS, {key[:-2]: texts for key, texts in CORPUS.items()}, None),
        (WITH_TRUTH, WITH_TRUTH, None),
        (TOKENS, RECORDS, None),
    ],
)
def test_the_files_of_language_models_score_as_tokens_do(score, capsys, predictions, annotations, tokenizer):
    control = score(save("tokens.json", TOKENS), "--annotations", save("corpus.json", CORPUS))
    results = score(
        save("a.json", predictions), "--annotations", save("b.json", annotations), "--tokens=given"
    )
    assert results["cider"] == control["cider"] > 300
    assert results["data_fingerprint"] == control["data_fingerprint"]
    assert results["prose_tokenizer"] == tokenizer
    assert ("tokenised as the references were" in capsys.readouterr().out) == bool(tokenizer)


@pytest.mark.parametrize(("tokens", "rule"), [("utterance", "utterance"), ("given", "words")])
def test_prose_follows_either_of_nr3ds_rules(score, tokens, rule):
    texts = {1: ("It's a 2-door cabinet.", "it 's a 2-door cabinet"), 2: ("Left, by a bed.", "left by a bed")}
    records = [
        {"scan_id": "s", "target_id": key, "utterance": text, "tokens": words.split()}
        for key, (text, words) in texts.items()
    ]
    prose = save("prose.json", {f"s|{key}": text for key, (text, _) in texts.items()})
    results = score(prose, "--annotations", save("nr3d.json", records), "--tokens", tokens)
    assert (results["rouge"], results["prose_tokenizer"]) == (pytest.approx(100), rule)


def test_real_captions_in_prose_score_as_their_tokens(real_data, score):
    captions = json.loads((real_data / "captions/pred_val.json").read_text())
    prose = save("prose.json", {key: as_prose(text) for key, (text,) in captions.items()})
    results = score(prose, "--annotations", str(real_data / "captions/corpus_val.json"))
    assert (results["cider"], results["prose_tokenizer"]) == (pytest.approx(41.66, abs=0.3), "scanrefer")


def test_one_object_has_no_cider(score, capsys):
    results = score(save("a.json", TOKENS), "--annotations", save("b.json", {"s|1|x": CORPUS["s|1|x"]}))
    assert (results["cider"], results["bleu4"], results["lost_cider"]) == (None, pytest.approx(100), {})
    assert "CIDEr is missing: it weighs words" in capsys.readouterr().out


def edited(change):
    """The submission as a file of its own, with `change` applied to each entry."""
    with zipfile.ZipFile("pred.zip") as archive:
        scenes = json.loads(archive.read("pred.json"))
    return save("edited.json", {name: [one | change(one) for one in own] for name, own in scenes.items()})


def test_only_the_benchmark_takes_captions_as_they_are(score):
    path = edited(lambda entry: {"caption": entry["caption"][4:-4].capitalize()})
    assert score(path, *BOXED[1:])["rouge@0.25"] == score(*BOXED)["rouge@0.25"]
    prose, tokens = (score(one, *BOXED[1:], "--protocol=benchmark") for one in (path, "pred.zip"))
    assert prose["rouge_f1@0.25"] < 0.8 * tokens["rouge_f1@0.25"]
    assert (prose["counts"]["unmarked_captions"], prose["prose_tokenizer"]) == (24, None)


def test_boxes_in_another_frame_are_named(score, capsys):
    with pytest.raises(SystemExit):
        score(edited(lambda entry: {"box": [[x, -z, y] for x, y, z in entry["box"]]}), *BOXED[1:])
    assert "another frame, as (x, -z, y)" in capsys.readouterr().err
    score(edited(lambda entry: {"box": (100 * np.array(entry["box"])).tolist()}), *BOXED[1:])
    assert "in metres?" in capsys.readouterr().out


def test_true_boxes_give_matched_captions_their_classes(score):
    captions = save("a.json", {f"{scene_id}|{number}": "a chair" for scene_id, number in DESCRIBED})
    plain, boxed = (score(captions, *BOXED[1:end]) for end in (3, 5))
    assert (plain["class_scores"], boxed["size_scores"]["objects"]) == ({}, {"large": 12})
    assert plain["data_fingerprint"] == boxed["data_fingerprint"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (BOXED[:3], "--scans"),
        ((*BOXED, "--out", "pred.zip"), "overwrite an input"),
        ((*BOXED, "--out", f"boxes/{VAL[0]}_aligned_bbox.npy"), "a file of a scan"),
        ((*BOXED, "--out", "boxes"), "not a file"),
        ((*BOXED, "--annotations", "scanrefer/ScanRefer_filtered_train.json"), "none of its scenes"),
        ((*BOXED, "--scans", "few.npz"), "few.npz: lacks"),
    ],
)
def test_mistakes_end_with_one_message(score, capsys, args, message):
    np.savez("few.npz", other=np.zeros((0, 8)))
    with pytest.raises(SystemExit, match="2"):
        score(*args)
    assert message in capsys.readouterr().err


def test_a_submission_says_that_it_was_cut(folder, score, capsys):
    scenes = {name: SCENES[name][0] for name in VAL}
    write_submission(folder / "pred.zip", scenes, cut=0.5)  # which every box passes
    assert "cut" not in score(*BOXED)
    write_submission(folder / "pred.zip", scenes, cut=0.75)
    assert score(*BOXED)["cut"] == 0.75
    assert capsys.readouterr().out.count("cut the boxes under an objectness of 0.750") == 1


def test_json_lines_find_their_objects_by_their_references(folder, score, capsys):
    keys = [key for key in DESCRIBED if key[0] in VAL]
    captions = {key: " ".join(DESCRIBED[key][0]) for key in keys} | {keys[0]: ""}
    by_key = {f"{scene}|{object_id}": text for (scene, object_id), text in captions.items()}
    (folder / "pred_val.json").write_text(json.dumps(by_key))
    records = [
        {
            "pred_response": captions[key],
            "gt_response": [" ".join(one).replace(" .", ".").capitalize() for one in DESCRIBED[key][::-1]],
        }
        for key in reversed(keys)
    ]
    records.append({"pred_response": "a bed", "gt_response": ["a bed of another data set"]})
    lines = folder / "pred.jsonl"
    lines.write_text("".join(json.dumps(record) + "\n" for record in records))

    options = "--annotations", "scanrefer", "--protocol", "leo"
    results = score("pred.jsonl", *options)
    assert results["per_object"] == score("pred_val.json", *options)["per_object"]
    assert (results["matched"], results["counts"]["unknown_keys"]) == (len(keys) - 1, 1)

    for text, message in [
        (json.dumps(records[-1]), "no line's gt_response"),
        (lines.read_text()[:-9], "line 10"),
    ]:
        lines.write_text(text)
        with pytest.raises(SystemExit):
            score("pred.jsonl", *options)
        assert message in capsys.readouterr().err
