import json
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from tests.metrics.scenes import cubes, proposed, random_scenes, results_of

from densecap3d.formats.annotations import read_annotations, references
from densecap3d.metrics import (
    THRESHOLDS,
    Evaluator,
    bootstrap,
    paired_bootstrap,
    score_captions,
    summarise_seeds,
)
from densecap3d.ops.boxes import box_iou
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects

TWO = {("s", 10): [("a", "brown", "chair")], ("s", 11): [("the", "round", "table")]}


def winners(protocol, proposals, objects, threshold=0.25):
    result = Evaluator(TWO, protocol).match("s", proposals, objects)
    return {object_id: match.proposal for object_id, match in result.matches[threshold].items()}


def evaluate(described, scenes, protocol="vote2cap"):
    evaluator = Evaluator(described, protocol)
    return evaluator.score(results_of(evaluator, scenes))


def test_best_overlap_wins_in_vote2cap_and_the_last_in_scan2cap():
    scene = proposed([0.2, 0.1, 0.1, 0.5]), cubes([0])
    assert winners("vote2cap", *scene) == winners("strict", *scene) == {10: 1}
    assert winners("scan2cap", *scene) == {10: 3}
    assert winners("scan2cap", *scene, threshold=0.5) == {10: 2}


def test_a_proposal_serves_one_box_even_an_undescribed_one():
    assert winners("vote2cap", proposed([0.3]), cubes([0, 9, 0.4])) == {}


def test_scan2cap_follows_the_query_and_loses_it_to_the_origin():
    for query, expected in [((0.0, 4, 0), {10: 0}), ((3.0, 5, 0), {}), ((0.0, 2, 0), {})]:
        assert winners("scan2cap", proposed([0], query_xyz=torch.tensor([query])), cubes([0, 3])) == expected


def test_only_strict_accepts_an_overlap_equal_to_the_threshold():
    scene = proposed([0], size=torch.tensor([[0.5, 1, 1]])), cubes([0])
    assert winners("vote2cap", *scene, threshold=0.5) == winners("scan2cap", *scene, threshold=0.5) == {}
    assert winners("strict", *scene, threshold=0.5) == {10: 0}


@pytest.mark.parametrize("protocol", ["vote2cap", "scan2cap"])
def test_dropped_absent_and_non_finite_boxes_match_nothing(protocol):
    assert winners(protocol, proposed([0], kept=torch.tensor([False])), cubes([0])) == {}
    assert winners(protocol, proposed([]), cubes([0])) == winners(protocol, proposed([0]), cubes([])) == {}
    assert winners(protocol, proposed([0, math.nan, math.inf]), cubes([0])) == {10: 0}


def test_a_miss_earns_credit_except_under_strict():
    scenes = {"s": (proposed([0], captions=["a brown chair"]), cubes([0, 3]))}
    loose, strict = (evaluate(TWO, scenes, protocol).scores for protocol in ("vote2cap", "strict"))
    texts = {0: ["sos a brown chair eos"], 1: ["sos the round table eos"]}
    for name, score in score_captions({0: texts[0][0], 1: "sos eos"}, texts).items():
        assert loose[f"{name}@0.5"] == pytest.approx(score)
    assert [strict[f"{name}@0.5"] for name in ("cider", "bleu4", "rouge")] == pytest.approx([500, 50, 50])
    assert (strict["matched@0.5"], strict["objects"]) == (1, 2)
    assert loose["rouge@0.5"] > 70


def test_references_are_cut_at_30_tokens():
    words = tuple(f"w{index}" for index in range(40))
    scenes = {"s": (proposed([0], captions=[" ".join(words[:30])]), cubes([0]))}
    assert evaluate({("s", 10): [words]}, scenes).scores["rouge@0.5"] == pytest.approx(100)


def test_order_repeats_and_earlier_runs_change_nothing():
    described, scenes = random_scenes(5)
    evaluator = Evaluator(described, "vote2cap")
    results = results_of(evaluator, scenes)
    whole, part = evaluator.score(results), evaluator.score(results[:2])
    assert evaluator.score(pickle.loads(pickle.dumps(results[::-1] + results[:1]))) == whole
    first = dict(list(scenes.items())[:2])
    assert part == evaluate({key: texts for key, texts in described.items() if key[0] in first}, first)
    assert (part.scores["objects"], whole.missing["meteor@0.5"]) == (6, "not requested")


def test_boxes_score_without_captions_or_references():
    evaluator = Evaluator({}, "vote2cap")
    results = [evaluator.match("s", proposed([20, 0, 0.1, 3.5]), cubes([0, 3]))]
    boxes, both = evaluator.score(results, captions=False), evaluator.score(results)
    assert boxes.class_ap["ap@0.25"]["cabinet"] == pytest.approx(50)  # wrong, right, repeated, right
    assert boxes.scores["map@0.5"] == pytest.approx(25)
    assert boxes.scores["ar@0.5"] == pytest.approx(50)
    assert "cider@0.5" not in boxes.scores
    assert both.scores["cider@0.5"] is None
    assert "no described objects" in both.missing["cider@0.5"]


def test_a_box_claims_only_the_true_box_that_it_overlaps_most():
    evaluator = Evaluator({}, "vote2cap")
    report = evaluator.score([evaluator.match("s", proposed([0, 0.2]), cubes([0, 0.2]))], captions=False)
    assert report.scores["ar@0.5"] == 100


def test_a_size_counts_its_own_true_boxes_and_its_own_false_ones():
    def cubed(*edges):
        return np.array(edges, np.float32)[:, None].repeat(3, 1)

    evaluator, objects = Evaluator({}, "vote2cap"), replace(cubes([0, 3, 6]), size=cubed(0.35, 1, 1))
    # A false large box; a medium one that fits the small object; a false medium one; a true large one.
    boxes = proposed([20, 0, 30, 3], size=torch.from_numpy(cubed(1, 0.4, 0.5, 1)))
    report = evaluator.score([evaluator.match("s", boxes, objects)], captions=False)
    assert report.size_ap["ap@0.5"] == pytest.approx({"small": 100, "large": 25})
    assert summarise_seeds([report, report]).to_json()["size_ap"] == report.size_ap


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_equals_a_walk_down_the_ranking(seed):
    described, scenes = random_scenes(4, seed)
    report = evaluate(described, scenes)
    for threshold, label in [(threshold, label) for threshold in THRESHOLDS for label in range(3)]:
        claims = []
        for name, (boxes, objects) in scenes.items():
            iou = box_iou(
                boxes.center[:, None], boxes.size[:, None], torch.tensor(objects.center), torch.ones(3)
            )
            best, box = (iou * torch.tensor(objects.label == label)).max(1)
            confidence = boxes.objectness * boxes.class_prob[:, label]
            claims += zip(
                confidence.tolist(), best.tolist(), [(name, index) for index in box.tolist()], strict=True
            )
        taken, precision, hits = set(), [], []
        for rank, (_, overlap, box) in enumerate(sorted(claims, reverse=True)):
            if overlap > threshold and box not in taken:
                taken.add(box)
                hits.append(rank)
            precision.append(len(taken) / (rank + 1))
        truths = sum((objects.label == label).sum() for _, objects in scenes.values())
        expected = 100 * sum(max(precision[rank:]) for rank in hits) / truths
        assert report.class_ap[f"ap@{threshold}"][CLASSES[label]] == pytest.approx(expected)


def test_seeds_give_mean_and_spread():
    reports = [evaluate(*random_scenes(2, seed)) for seed in range(3)]
    values = [report.scores["cider@0.25"] for report in reports]
    summary = summarise_seeds(reports).to_json()
    assert summary["cider@0.25"] == pytest.approx(np.mean(values))
    assert summary["spread"]["cider@0.25"] == pytest.approx(np.std(values, ddof=1))
    assert [seed["cider@0.25"] for seed in summary["per_seed"]] == values
    assert summary["meteor@0.5"] is summary["spread"]["meteor@0.5"] is None
    assert "spread" not in summarise_seeds(reports[:1]).to_json()


def test_the_interval_is_as_wide_as_the_standard_error_over_scenes():
    report = evaluate(*random_scenes(60))
    rouge = np.reshape([row["rouge"] for row in report.per_object if row["threshold"] == 0.5], (60, 3)).mean(
        1
    )
    interval = bootstrap(report)["rouge@0.5"]
    assert interval["low"] < report.scores["rouge@0.5"] < interval["high"]
    assert interval["high"] - interval["low"] == pytest.approx(2 * 1.96 * rouge.std() / 60**0.5, rel=0.1)
    assert bootstrap(evaluate(*random_scenes(1))) == {}


def test_paired_comparison_tells_equal_from_worse():
    described, scenes = random_scenes(12)
    mute = {name: (replace(boxes, captions=["it"] * 8), objects) for name, (boxes, objects) in scenes.items()}
    report = evaluate(described, scenes)
    assert paired_bootstrap(report, report)["cider@0.25"] == {"difference": 0, "low": 0, "high": 0, "p": 1}
    gain = paired_bootstrap(report, evaluate(described, mute))["cider@0.25"]
    assert 0 < gain["low"] < gain["difference"] == report.scores["cider@0.25"]
    assert gain["p"] < 0.01
    with pytest.raises(ValueError, match="same objects"):
        paired_bootstrap(report, evaluate(*random_scenes(3)))


def test_scan2cap_matches_as_the_reference_does(real_data):
    found, true = (
        np.load(real_data / f"golden/{name}.npz") for name in ("votenet_xyz_color_normal", "input")
    )
    names = "center", "size", "objectness", "class_prob", "query_xyz", "kept", "kept"
    proposals = Proposals(*(torch.from_numpy(found[name]) for name in names))
    objects = Objects(true["center"], true["size"], true["label"], true["object_id"])
    evaluator = Evaluator(references(read_annotations(real_data / "scanrefer")), "scan2cap")
    matches = evaluator.match("scene0000_00", proposals, objects).matches
    assert {
        str(threshold): {str(object_id): match.proposal for object_id, match in matched.items()}
        for threshold, matched in matches.items()
    } == json.loads((real_data / "golden/spacap3d_fixture.json").read_text())["scan2cap_match"]


def test_map_counts_as_many_classes_as_there_are():
    classes = [*CLASSES, "piano"]
    boxes = proposed([0, 20], class_prob=torch.eye(19)[[18, 0]])
    evaluator, objects = Evaluator({}, "vote2cap", classes=classes), cubes([0, 3], [18, 0])
    report = evaluator.score([evaluator.match("s", boxes, objects)], captions=False)
    assert (report.class_ap["ap@0.5"], report.scores["map@0.5"]) == ({"cabinet": 0, "piano": 100}, 50)
    with pytest.raises(InputError, match="19 classes, but the evaluation has 18"):
        Evaluator({}, "vote2cap").match("s", boxes, objects)


def test_distinct_is_the_share_of_matched_captions_that_differ():
    described = {("s", 10 + index): [("a", "box", str(index))] for index in range(5)}
    boxes = proposed([0, 3, 6, 9.5], captions=["a box", "a box", "a cube", "a crate"])
    scores = evaluate(described, {"s": (boxes, cubes([0, 3, 6, 9, 12]))}).scores
    assert (scores["distinct@0.25"], scores["distinct@0.5"]) == pytest.approx((75, 200 / 3))
    assert evaluate(described, {"s": (proposed([]), cubes([0]))}).scores["distinct@0.5"] is None


def test_the_fingerprint_follows_the_references_and_true_boxes_of_the_scored_scenes():
    def fingerprint(described, boxes, objects):
        return evaluate(described, {"s": (proposed(boxes, captions=["a"]), cubes(objects))}).data_fingerprint

    first = fingerprint(TWO, [0], [0, 3])
    assert first == fingerprint(TWO | {("other", 1): [("a",)]}, [7], [0, 3])
    assert first != fingerprint(TWO, [0], [0, 4])
    assert first != fingerprint(TWO | {("s", 10): [("a", "chair")]}, [0], [0, 3])


def test_under_leo_each_object_takes_its_best_proposal_even_a_shared_or_dropped_one():
    objects = cubes([0, 0.4])
    proposals = proposed([5, 0.3, 0.9], kept=torch.tensor([True, False, True]))
    assert winners("leo", proposals, objects, threshold=0.5) == {10: 1, 11: 1}
    assert winners("leo", proposed([0], size=torch.tensor([[0.5, 1, 1]])), cubes([0]), 0.5) == {10: 0}
    assert winners("leo", proposed([]), objects) == {}


def test_leo_scores_a_miss_as_its_markers_and_cuts_no_reference():
    long = tuple(f"word{number}" for number in range(40))
    scenes = {"s": (proposed([0], captions=[" ".join(long)]), cubes([0, 3]))}
    scores = evaluate(TWO | {("s", 10): [long]}, scenes, "leo").scores
    texts = {0: [f"sos {' '.join(long)} eos"], 1: ["sos the round table eos"]}
    for name, score in score_captions({0: texts[0][0], 1: "sos eos"}, texts).items():
        assert scores[f"{name}@0.5"] == pytest.approx(score)


def test_a_missed_object_knows_which_object_took_its_box():
    scenes = {"s": (proposed([0.3], captions=["a table"]), cubes([0, 0.4]))}
    assert [row.box_object_id for row in evaluate(TWO, scenes).evidence] == [11, 11]
    assert [row.box_object_id for row in evaluate(TWO, scenes, "leo").evidence] == [10, 11]


def test_strings_in_place_of_tokens_or_object_ids_are_refused():
    for captions in (["a brown chair"], "a brown chair"):
        with pytest.raises(InputError, match="sequence of tokens"):
            Evaluator({("s", 10): captions}, "vote2cap")
    with pytest.raises(InputError, match="integer object id"):
        Evaluator({("s", "10"): TWO["s", 10]}, "vote2cap")
    evaluator, objects = Evaluator(TWO, "vote2cap"), cubes([0])
    with pytest.raises(InputError, match="integer object id"):
        evaluator.match("s", proposed([0]), replace(objects, object_id=objects.object_id.astype(str)))
    with pytest.raises(InputError, match="integer object id"):
        evaluator.score_matched({("s", "10"): "a brown chair"})
