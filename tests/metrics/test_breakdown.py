from statistics import fmean

import numpy as np
import pytest
from tests.metrics.scenes import cubes, proposed, random_scenes, results_of

from densecap3d.metrics import Corpus, Evaluator, summarise_seeds

NOUNS = ("chair", "table", "bed", "lamp")
DESCRIBED = {("s", 10 + index): [("a", noun, "here")] for index, noun in enumerate(NOUNS)}


def evaluate(described, scenes, protocol="vote2cap"):
    evaluator = Evaluator(described, protocol)
    return evaluator.score(results_of(evaluator, scenes))


@pytest.fixture
def report():
    """A good box and caption, a loose box, a box that barely touches, and nothing at all."""
    boxes = proposed([6.75, 3.5, 0], captions=["a bed here", "a table here", "a chair here"])
    objects = cubes([0, 3, 6, 9], [2, 2, 1, 1])
    objects.size[3] = 0.1
    return evaluate(DESCRIBED, {"s": (boxes, objects)})


def test_each_object_has_its_box_or_else_the_closest(report):
    assert [(row.outcome, row.caption, row.label, row.size_group) for row in report.evidence] == [
        ("found", "a chair here", "chair", "large"),
        ("badly_boxed", "a table here", "chair", "large"),
        ("missed", None, "bed", "large"),
        ("missed", None, "bed", "small"),
    ]
    assert [row.iou for row in report.evidence] == pytest.approx([1, 1 / 3, 1 / 7, None])
    row = report.evidence[1]
    assert (row.true_box, row.box) == ([3, 5, 0, 1, 1, 1], [3.5, 5, 0, 1, 1, 1])
    assert (row.references, row.box_label, row.objectness, row.predictions) == (
        ["a table here"],
        "cabinet",
        0.75,
        3,
    )


def test_the_box_shown_is_the_one_whose_caption_was_scored():
    scenes = {"s": (proposed([0, 0.2, 0.5], captions=["best", "later", "last"]), cubes([0]))}
    row = evaluate(DESCRIBED, scenes, "scan2cap").evidence[0]
    assert (row.caption, row.iou) == ("later", pytest.approx(2 / 3))


def test_scores_by_class_and_size_and_the_lost_cider(report):
    results = report.to_json()
    assert results["class_scores"]["cider@0.5"] == pytest.approx({"bed": 0, "chair": 500})
    assert results["class_scores"]["cider@0.25"] == pytest.approx({"bed": 0, "chair": 1000})
    assert results["size_scores"]["objects"] == {"small": 1, "large": 3}
    expected = {"attainable": 1000, "missed": 500, "badly_boxed": 250, "badly_described": 0}
    assert results["lost_cider"] == pytest.approx(expected)


@pytest.mark.parametrize("protocol", ["vote2cap", "scan2cap", "strict", "benchmark"])
def test_the_parts_add_up_over_seeds(protocol):
    described, scenes = random_scenes(5)
    others = {name: (random_scenes(5, 1)[1][name][0], objects) for name, (_, objects) in scenes.items()}
    report = summarise_seeds([evaluate(described, one, protocol) for one in (scenes, others)])
    cider, by_class = report.scores["cider@0.5"], report.class_scores
    attainable, *losses = report.lost_cider.values()
    assert attainable - sum(losses) == pytest.approx(cider)
    assert fmean(by_class["cider@0.5"].values(), by_class["objects"].values()) == pytest.approx(cider)
    assert fmean(row.scores["cider@0.5"] for row in report.evidence) == pytest.approx(cider)
    assert [row.seed for row in report.evidence] == [0] * 15 + [1] * 15


def test_the_attainable_cider_is_that_of_the_best_reference():
    references = [[" ".join(tokens) for tokens in texts] for texts in random_scenes(3)[0].values()]
    corpus = Corpus(references)
    each = [corpus.tally([texts[index] for texts in references])[:, 1].numpy() for index in range(2)]
    assert corpus.attainable_cider == pytest.approx(np.maximum(*each))
