"""`DenseCaptionScore`, as another project would use it."""

import doctest
import json
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch import distributed

from densecap3d.metrics import DenseCaptionScore, dense
from densecap3d.structures.errors import InputError

WORDS = ["a", "the", "red", "chair", "table", "is", "near", "door", "."]


def scenes(count):
    """Predictions near some of the true boxes, and objects with 0 to 2 references."""
    random = np.random.default_rng(0)

    def caption():
        return " ".join(random.choice(WORDS, random.integers(3, 9)))

    preds, target = [], []
    for _ in range(count):
        true = torch.tensor(np.hstack([random.random((6, 3)) * 9, 1 + random.random((6, 3))]))
        found = true[1:] + torch.tensor(random.normal(0, 0.2, (5, 6)))
        preds.append({"boxes": found, "captions": [caption() for _ in found]})
        target.append({"boxes": true, "captions": [[caption() for _ in range(row % 3)] for row in range(6)]})
    return preds, target


def score(preds, target, **options):
    metric = DenseCaptionScore(**options)
    metric.update(preds, target)
    return metric.compute()


def test_its_example_runs():
    assert doctest.testmod(dense) == (0, 6)


def test_it_gives_the_scores_of_the_authors_evaluation(real_data):
    submission, corpus, golden = (
        json.loads((real_data / name).read_text())
        for name in ("golden/submission.json", "captions/corpus_val.json", "golden/scores.json")
    )
    references = {tuple(key.split("|")[:2]): captions for key, captions in corpus.items()}
    true_boxes = np.load(real_data / "layouts/boxes.npz")
    metric = DenseCaptionScore()
    for name, entries in submission.items():
        corners = np.array([entry["box"] for entry in entries])
        boxes = np.hstack([corners.mean(1), np.ptp(corners, axis=1)])
        true = true_boxes[name]
        described = [references.get((name, str(int(object_id))), []) for object_id in true[:, 7]]
        metric.update(
            [{"boxes": boxes, "captions": [entry["caption"] for entry in entries]}],
            [{"boxes": true[:, :6], "captions": described}],
        )
    for name, value in metric.compute().items():
        kind, threshold = name.split("@")
        assert float(value) == pytest.approx(golden["submission.json"][threshold][kind], abs=1e-4)


def test_prose_and_markers_score_as_tokens_do():
    preds, target = scenes(3)

    def spelled(spell):
        return [scene | {"captions": list(map(spell, scene["captions"]))} for scene in preds]

    expected = score(preds, target)
    assert 0 < expected["cider@0.5"] < expected["cider@0.25"]
    assert score(spelled(lambda text: f"sos {text} eos"), target) == expected
    assert score(spelled(lambda text: text.capitalize().replace(" .", ".")), target) == expected


def test_a_scene_without_predictions_misses_its_objects():
    _, target = scenes(1)
    found = score([{"boxes": torch.empty(0, 6), "captions": []}], target, protocol="strict")
    assert set(map(float, found.values())) == {0}


def share_of_a_process(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=1), 3, rank)
    preds, target = scenes(3)
    metric = DenseCaptionScore()
    for row in ([0, 1], [2, 0], [])[rank]:  # a sampler repeats a scene, and one process gets none
        metric.update([preds[row]], [target[row]])
    torch.save(metric.compute(), folder / f"{rank}.pt")


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_processes_agree_with_one_that_sees_every_scene_once(tmp_path):
    torch.multiprocessing.start_processes(share_of_a_process, (tmp_path,), 3, start_method="fork")
    assert [torch.load(tmp_path / f"{rank}.pt") for rank in range(3)] == [score(*scenes(3))] * 3


@pytest.mark.gpu
def test_it_takes_and_gives_tensors_on_a_gpu():
    preds, target = scenes(2)
    metric = DenseCaptionScore().cuda()
    metric.update([scene | {"boxes": scene["boxes"].cuda()} for scene in preds], target)
    torch.testing.assert_close(metric.compute(), {k: v.cuda() for k, v in score(preds, target).items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [0] * 6}, "keys boxes and captions alone"),
        ({"boxes": torch.ones(6, 7)}, r"shape \(6, 6\)"),
        ({"boxes": -torch.ones(6, 6)}, "negative size"),
        ({"captions": ["a chair"] * 6}, "a list of captions"),
        ({"captions": [[["a", "chair"]]] * 6}, "not text"),
    ],
)
def test_other_targets_are_refused(change, message):
    preds, target = scenes(1)
    with pytest.raises(InputError, match=message):
        score(preds, [target[0] | change])


@pytest.mark.parametrize("options", [{"protocol": "x"}, {"iou_thresholds": [0.75]}, {"metrics": "cider"}])
def test_other_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        DenseCaptionScore(**options)
