import numpy as np
import pytest
import torch

from densecap3d.metrics.cut import JudgedBoxes, detection_cut, judge_boxes
from densecap3d.structures.detections import Proposals
from densecap3d.structures.scan import Objects


def judged(scores_by_x, true_xs, length=1.0):
    """Unit cubes along x, judged against true boxes of this length."""
    center = torch.tensor([[x, 0.0, 0.0] for x in scores_by_x]).reshape(-1, 3)
    every = torch.ones(len(center), dtype=torch.bool)
    scores = torch.tensor(list(scores_by_x.values()))
    proposals = Proposals(
        center, torch.ones_like(center), scores, every[:, None].float(), center, every, every
    )
    true_center = np.array([[x, 0.0, 0.0] for x in true_xs]).reshape(-1, 3)
    ids = np.arange(len(true_center))
    return judge_boxes(proposals, Objects(true_center, np.ones_like(true_center) * [length, 1, 1], ids, ids))


def test_the_cut_lies_between_the_true_boxes_and_the_false_ones():
    scenes = [judged({0: 0.9, 3: 0.2, 6: 0.7}, [0, 6]), judged({0: 0.3}, []), judged({}, [1])]
    assert detection_cut(scenes) == pytest.approx(0.5)


def test_repeats_are_not_judged_and_an_object_is_found_once():
    assert judged({0: 0.9, 0.7: 0.8}, [0]).objectness == pytest.approx([0.9])
    assert judged({-0.5: 0.8, 0.5: 0.9}, [0], length=2).true.tolist() == [True, False]


def test_no_true_box_gives_no_cut():
    assert detection_cut([judged({0: 0.9}, [5])]) is None
    assert detection_cut([]) is None


@pytest.mark.parametrize("seed", range(10))
def test_no_other_cut_has_a_better_f1(seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(1, 11, (3, 12)) / 10
    true = rng.random(scores.shape) < scores

    def f1(cut):
        return 2 * true[scores >= cut].sum() / (36 + (scores >= cut).sum())

    cut = detection_cut([JudgedBoxes(*scene, 12) for scene in zip(scores, true, strict=True)])
    assert f1(cut) == max(map(f1, np.unique(scores)))
