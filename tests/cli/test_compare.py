import csv
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import pytest
from tests.metrics.scenes import random_scenes, results_of

from densecap3d.cli.main import main
from densecap3d.formats.evidence import evidence_path, write_evidence
from densecap3d.formats.results import write_results
from densecap3d.metrics import Evaluator, paired_bootstrap, summarise_seeds

DESCRIBED, SCENES = random_scenes(8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluate(seed, protocol="vote2cap"):
    """Another model's boxes and captions on the same scenes, with another number of boxes in each."""
    evaluator, scenes = Evaluator(DESCRIBED, protocol), {}
    for count, (name, (boxes, _)) in enumerate(random_scenes(8, seed)[1].items(), 1):
        boxes.kept[count:] = False
        scenes[name] = replace(boxes, captions=boxes.captions[:count]), SCENES[name][1]
    return evaluator.score(results_of(evaluator, scenes))


def save_run(name, report, seed=0, lr=1.0, without=(), **more):
    """A run's folder, whose paths and workers are its own."""
    config = {
        "seed_everything": seed,
        "schedule": {"mle": {"lr": lr, "epochs": 2}},
        "saving": {"minutes": seed},
    }
    config["data"] = {"scans": f"/{name}", "cache": name, "workers": seed}
    record = {"seed": seed, "scenes": 8, "config": config, "data": {"fingerprint": "f", "tokens": "given"}}
    results = report.to_json() | record | more
    write_results(
        path := Path(name, "results.json"), {key: results[key] for key in results if key not in without}
    )
    if "evidence" not in without:
        write_evidence(evidence_path(path), report.evidence)
    return name


@pytest.fixture
def compare(capsys):
    def run(*args):
        main(["compare", *args, "--format=csv"])
        out, notes = capsys.readouterr()
        return list(csv.DictReader(out.splitlines())), notes

    return run


def test_seeds_share_a_row_and_settings_that_differ_get_a_column(compare):
    reports = [evaluate(seed) for seed in range(4)]
    settings = [(0, 1.0), (0, 0.5), (1, 1), (2, 1.0)]
    runs = [save_run(name, report, *own) for name, report, own in zip("abcd", reports, settings, strict=True)]
    (first, second), notes = compare(*runs)
    assert list(first.items())[:3] == [("Run", "a, c, d"), ("Seeds", "3"), ("schedule.mle.lr", "'1")]
    assert list(first)[3] == "CIDEr@0.5"
    ciders = [reports[index].scores["cider@0.5"] for index in (0, 2, 3)]
    assert (float(first["CIDEr@0.5"]), float(first["CIDEr@0.5 sd"])) == pytest.approx(
        (fmean(ciders), stdev(ciders))
    )
    gain = reports[1].scores["cider@0.5"] - fmean(ciders)
    assert float(second["CIDEr@0.5 gain"]) == pytest.approx(gain, abs=1e-3)
    assert (second["Run"], second["CIDEr@0.5 sd"]) == ("b", "")
    assert notes.startswith("Averaged, though what made the weights is not recorded in a/")


@pytest.mark.parametrize(
    "more", [{"decoding": "beam"}, {"changes": {"schedule.mle.lr": [1, 2]}}, {"checkpoint": {"phase": "mle"}}]
)
def test_what_changes_a_result_splits_the_seeds(compare, more):
    report, idle = evaluate(0), {"changes": {"data.workers": [0, 2]}, "checkpoint": {"step": 3}}
    rows, _ = compare(
        save_run("a", report), save_run("b", report, 1, **more), save_run("c", report, 2, **idle)
    )
    assert [row["Run"] for row in rows] == ["a, c", "b"]


def test_of_many_settings_those_that_tell_the_rows_apart_are_shown(capsys):
    def config(width, lr):
        return {"model": dict.fromkeys("uvwxyz", width), "lr": lr}

    runs = {"a": config(1, 1), "b": config(2, 1), "c": config(2, 2)}
    main(["compare", *(save_run(name, evaluate(0), config=own) for name, own in runs.items())])
    table = " ".join(capsys.readouterr().out.split())
    assert table.startswith("| Run | model.u | lr | model.v | model.w | CIDEr@0.5 |")
    assert "Further settings that differ: 3," in table


def test_an_older_run_on_scanrefer_goes_beside_a_scored_file_but_not_one_on_other_tokens(compare, capsys):
    report = evaluate(0)
    older = save_run(
        "a", report, without=["data_fingerprint"], data={"fingerprint": "f", "tokens": "utterance"}
    )
    for name in ("val.json", "nr3d.csv"):
        write_results(Path(f"{name}.out"), report.to_json() | {"tokens": "given", "annotations": name})
    assert "not fully checked" in compare(older, "val.json.out")[1]
    with pytest.raises(SystemExit):
        compare(older, "nr3d.csv.out")
    assert "tokenisations" in capsys.readouterr().err


def test_one_seed_twice_is_not_two_seeds(compare):
    rows, notes = compare(save_run("a", evaluate(0)), save_run("b", evaluate(1)))
    assert [row["Run"] for row in rows] == ["a", "b"]
    assert "same seed" in notes


@pytest.mark.parametrize(
    ("protocol", "score", "heading"),
    [("vote2cap", "rouge@0.25", "ROUGE-L@0.25"), ("benchmark", "cider_f1@0.5", "CIDEr F1@0.5")],
)
def test_intervals_from_the_evidence_and_from_per_object_are_the_paired_bootstraps(
    compare, protocol, score, heading
):
    baseline, report = evaluate(0, protocol), evaluate(1, protocol)
    write_results(Path("scored.json"), report.to_json() | {"per_object": report.per_object})
    twice = save_run("b", summarise_seeds([report, report]), lr=2)
    rows, _ = compare(save_run("a", baseline), twice, "scored.json", "--scores", score)
    expected = list(paired_bootstrap(report, baseline)[score].values())[:3]
    for row in rows[1:]:
        shown = [float(row[f"{heading} gain{part}"]) for part in ("", " low", " high")]
        assert shown == pytest.approx(expected, abs=1e-3)


def test_evidence_of_other_weights_gives_no_interval(compare):
    runs = save_run("a", evaluate(0)), save_run("b", evaluate(1), lr=2)
    write_evidence(Path("b/results.evidence.csv"), evaluate(2).evidence)
    rows, notes = compare(*runs)
    assert "CIDEr@0.5 gain" not in rows[1]
    assert "add up to cider@0.5 in b/results.json" in notes


def test_results_without_evidence_or_fingerprint_go_into_the_table(compare):
    report, end = evaluate(1), {"phases": {}, "last": {"checkpoint": {"phase": "mle", "epoch": 2}}}
    older = save_run("b", report, lr=2, without=("evidence", "data_fingerprint", "distinct@0.5"), **end)
    (_, row), _ = compare(save_run("a", evaluate(0)), older)
    assert (float(row["CIDEr@0.5"]), row["distinct@0.5"]) == (report.scores["cider@0.5"], "")


def test_the_tokens_setting_does_not_matter_where_the_references_are_the_same(compare):
    other = save_run("b", evaluate(1), 1, data={"fingerprint": "f", "tokens": "utterance"})
    assert len(compare(save_run("a", evaluate(0)), other)[0]) == 1


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"protocol": "strict"}, "protocols: a/results.json has 'vote2cap', and b/results.json has 'strict'"),
        ({"boxes": "truth"}, "kinds of boxes"),
        ({"matched": 3}, "kinds of boxes"),
        ({"data_fingerprint": "other"}, "references or true boxes differ"),
        ({"data_fingerprint": "other", "data": {"tokens": "utterance"}}, "tokenisations"),
        ({"without": ["data_fingerprint"], "objects": 5}, "numbers of described objects"),
        ({"without": ["data_fingerprint"], "data": {"fingerprint": "g"}}, "`validate` b again"),
        ({"finished": False}, "stopped before its end"),
        ({"phases": {}, "last": {"checkpoint": {"phase": "mle", "epoch": 1}}}, "stopped before its end"),
        ({"without": ["protocol"]}, "holds no scores"),
        ({"per_object": [3]}, "per_object is damaged"),
    ],
)
def test_what_cannot_be_compared_is_refused(compare, capsys, more, message):
    with pytest.raises(SystemExit, match="2"):
        compare(save_run("a", evaluate(0)), save_run("b", evaluate(0), lr=2, **more))
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["a/results.json"], "given twice"),
        (["X=b", "X=c"], "the name 'X' is given twice"),
        (["X=b,"], "nor of the form NAME=PATH,PATH"),
        (["a=b"], "is that of another row"),
        (
            ["X=b,c"],
            "X: b/results.json and c/results.json are not two seeds of one experiment: schedule.mle.lr is 2",
        ),
        (["X=c,d"], "both were trained with the seed 1"),
        (["."], "no such file"),
        (["list.json"], "not a run's results.json"),
        (["later.json"], "its format is 2"),
        (["--scores", "cider@0.75"], "no result has a number under 'cider@0.75'"),
    ],
)
def test_mistakes_end_with_one_message(compare, capsys, args, message):
    Path("list.json").write_text("[]")
    for name, seed, lr in ("b", 0, 2), ("c", 1, 3), ("d", 1, 3):
        save_run(name, evaluate(0), seed, lr)
    Path("later.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(SystemExit, match="2"):
        compare(save_run("a", evaluate(0)), *args)
    assert message in capsys.readouterr().err


def test_compare_imports_no_torch():
    runs = [save_run("a", evaluate(0)), save_run("b", evaluate(1), lr=2)]
    command = [sys.executable, "-X", "importtime", "-m", "densecap3d", "compare", *runs]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "gain" in done.stdout
    assert " torch" not in done.stderr


def test_named_rows_keep_their_order_and_may_start_from_detectors_of_their_own(compare):
    for seed, name in enumerate("ab"):
        save_run(name, evaluate(seed), seed, config={"model": {"init_from": f"{name}.ckpt"}})
    save_run("lr=2,seed=0", evaluate(2), lr=2)
    save_run("lr=3,seed=0", evaluate(3), lr=3)
    rows, _ = compare("lr=2,seed=0", "BiCA=a,b", "Ours=lr=3,seed=0")
    assert [(row["Run"], row["Seeds"]) for row in rows] == [
        ("lr=2,seed=0", "1"),
        ("BiCA", "2"),
        ("Ours", "1"),
    ]
    assert rows[1]["model.init_from"] == "a.ckpt, b.ckpt"


@pytest.mark.parametrize(
    ("protocol", "name", "scores"),
    [
        ("vote2cap", "O4C and C4O (BiCA paper, Table 3)", ["85.14", "42.27", "57.58"]),
        ("scan2cap", "D: C with relations (SpaCap3D paper, Table 2)", ["42.53", "", "34.44"]),
    ],
)
def test_published_rows_are_marked_as_the_papers(compare, protocol, name, scores):
    report = evaluate(0, protocol)
    (own, *_, last), _ = compare(save_run("a", report), "--published")
    assert (own["Run"], last["Run"]) == ("a", name)
    assert [last[f"{score}@0.5"] for score in ("CIDEr", "BLEU-4", "mAP")] == scores
    assert "from other data, and cannot be compared" in last["Caption"]
    rows, _ = compare(save_run("b", report, scenes=141, objects=2068), "--published")
    assert "other data" not in rows[0]["Caption"]


@pytest.mark.parametrize("more", [{"protocol": "strict"}, {"boxes": "truth"}])
def test_published_rows_go_only_beside_scores_of_their_kind(compare, capsys, more):
    with pytest.raises(SystemExit, match="2"):
        compare(save_run("a", evaluate(0), **more), "--published")
    assert "the papers score detected boxes under the protocol" in capsys.readouterr().err


def test_validations_of_weights_that_do_not_say_what_made_them_are_averaged_only_by_name(compare):
    runs = [save_run(name, evaluate(seed), seed, provenance={}) for seed, name in enumerate("ab")]
    rows, notes = compare(*runs)
    assert [row["Run"] for row in rows] == ["a", "b"]
    assert "do not say what made them" in notes
    assert compare("X=a,b")[0][0]["Seeds"] == "2"


def test_a_setting_that_is_off_agrees_with_a_result_from_before_it_existed(compare):
    configs = {
        "old": {"lr": 1},
        "off": {"lr": 1, "new": 0, "newer": None},
        "on": {"lr": 1, "new": 8, "newer": None},
    }
    rows, _ = compare(
        *(save_run(name, evaluate(0), seed, config=configs[name]) for seed, name in enumerate(configs))
    )
    assert [row["Run"] for row in rows] == ["old, off", "on"]
    assert ("new" in rows[0], "newer" in rows[0]) == (True, False)
