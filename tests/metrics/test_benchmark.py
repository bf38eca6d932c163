from dataclasses import replace

import numpy as np
import pytest
import torch
from tests.metrics.scenes import cubes, proposed, random_scenes, results_of

from densecap3d.formats.predictions import read_predictions, write_submission
from densecap3d.metrics import Evaluator, bootstrap, choose_cut
from densecap3d.metrics.benchmark import overlaps

TWO = {("s", 10): [("a", "brown", "chair")], ("s", 11): [("the", "round", "table")]}


def evaluate(described, scenes):
    evaluator = Evaluator(described, "benchmark")
    return evaluator.score(results_of(evaluator, scenes))


def matches(proposals, objects, threshold=0.5):
    return Evaluator(TWO, "benchmark").match("s", proposals, objects).matches[threshold]


def test_an_object_left_over_gets_the_first_prediction_again():
    found = matches(proposed([0]), cubes([0, 0.2]))
    assert found == {10: (0, pytest.approx(1)), 11: (0, pytest.approx(2 / 3))}


def test_first_means_first_in_the_file_and_not_most_confident():
    described, objects = TWO | {("s", 12): [("a", "bed")]}, cubes([0, 0.2, 9])
    for xs, hits in [([0, 9], 3), ([9, 0], 2)]:
        boxes = proposed(xs, objectness=torch.tensor([0.5, 0.9]), captions=["a round table"] * 2)
        scores = evaluate(described, {"s": (boxes, objects)}).scores
        assert scores["matched@0.5"] == hits
        assert choose_cut({"s": boxes}, {"s": objects}, described).uncut_f1 == pytest.approx(
            scores["cider_f1@0.5"]
        )


def test_the_giou_ignores_the_intersection():
    iou, giou = overlaps(np.array([[0.5, 0, 0, 1, 1, 1]]), np.array([[0.0, 0, 0, 1, 1, 1]]))
    assert (iou.item(), giou.item()) == pytest.approx((1 / 3, 2 / 1.5 - 1))


def test_half_an_overlap_is_just_too_little():
    assert matches(proposed([0], size=torch.tensor([[0.5, 1, 1]])), cubes([0])) == {}


def test_surplus_boxes_cost_precision_even_on_undescribed_objects():
    boxes = proposed([6, 0, 20], captions=["a bed", "a brown chair", "a lamp"])
    scenes = {"s": (boxes, cubes([0, 3, 6])), "undescribed": (boxes, cubes([0]))}
    scores = evaluate(TWO, scenes).scores
    assert [scores[f"rouge_{kind}@0.5"] for kind in ("precision", "recall", "f1")] == pytest.approx(
        [100 / 3, 50, 40]
    )
    assert scores["map@0.5"] == pytest.approx(25 / 18)  # wrong, right, wrong; and 17 classes without objects
    assert (scores["predicted"], scores["meteor_f1@0.5"]) == (3, None)


def test_map_leaves_out_unconfident_boxes_but_captions_do_not():
    boxes = proposed([0], objectness=torch.tensor([0.04]), captions=["a brown chair"])
    scores = evaluate(TWO, {"s": (boxes, cubes([0, 3]))}).scores
    assert (scores["map@0.5"], scores["matched@0.5"]) == (0, 1)


def test_references_are_whole_and_rescans_are_left_out():
    words = tuple(f"w{index}" for index in range(40))
    scene = proposed([0], captions=[" ".join(words)]), cubes([0])
    names = "scene0001_00", "scene0001_01"
    scores = evaluate({(name, 10): [words] for name in names}, dict.fromkeys(names, scene)).scores
    assert (scores["rouge_f1@0.5"], scores["objects"]) == (pytest.approx(100), 1)


def test_without_references_all_true_boxes_count():
    evaluator = Evaluator({}, "benchmark")
    report = evaluator.score([evaluator.match("s", proposed([0]), cubes([0]))], captions=False)
    assert report.scores["map@0.5"] == 100


def test_the_interval_is_that_of_f1():
    report = evaluate(*random_scenes(30))
    low, high = bootstrap(report)["rouge_f1@0.25"].values()
    assert low < report.scores["rouge_f1@0.25"] < high < report.scores["rouge_recall@0.25"]


@pytest.mark.parametrize("seed", range(4))
def test_the_cut_is_the_best_of_all_submissions(tmp_path, seed):
    described, scenes = random_scenes(12, seed)
    rng, truth = np.random.default_rng(seed), {name: cubes([0, 0.2, 3, 6]) for name in scenes}
    boxes = {}
    for name, (own, _) in scenes.items():
        kept = torch.from_numpy(rng.random(8) < 0.8 * bool(boxes))  # the first scan has none
        objectness = torch.from_numpy(rng.integers(1, 8, 8) / 8)
        boxes[name] = replace(own, objectness=objectness, kept=kept, captions=own.captions[: kept.sum()])

    def f1(cut):
        write_submission(tmp_path / "pred.zip", boxes, cut)
        written = read_predictions(tmp_path / "pred.zip").scenes
        return evaluate(described, {name: (written[name], truth[name]) for name in truth}).scores[
            "cider_f1@0.5"
        ]

    chosen, tried = choose_cut(boxes, truth, described), [f1(cut / 8) for cut in range(9)]
    assert (chosen.f1, f1(chosen.objectness)) == pytest.approx((max(tried),) * 2)
    assert 0 < chosen.uncut_f1 == pytest.approx(tried[0])


def test_nothing_is_cut_where_nothing_is_found():
    for boxes in (proposed([]), proposed([20, 30], captions=["a", "b"])):
        assert choose_cut({"s": boxes}, {"s": cubes([0, 3])}, TWO) == (0, 0, 0)
