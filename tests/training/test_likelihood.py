"""The cross-entropy of the validation captions."""

from types import SimpleNamespace

import pytest
import torch
from tests.tiny import built_with_batch, fit, results, tiny_module

from densecap3d.metrics.matching import Match
from densecap3d.text.vocabulary import EOS
from densecap3d.training import likelihood
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule


@torch.no_grad()
def test_each_reference_is_scored_word_by_word_on_its_objects_proposal(rooms, tmp_path, monkeypatch):
    monkeypatch.setattr(likelihood, "CAPTIONS_AT_ONCE", 2)
    module, batch = built_with_batch(tiny_module("bica"), rooms, tmp_path)
    network = module.eval().network
    located, _ = module.predictor.propose(batch.points, batch.groups)
    references = {
        ("a", 4): [("this", "is", "a", "chair"), ("a", "table")],
        ("a", 5): [("missed",)],
        ("b", 4): [("it", "is", "red")],
    }
    scenes = [
        SimpleNamespace(scene_id="a", matches={0.25: {4: Match(3, 0.3)}}),
        SimpleNamespace(scene_id="b", matches={0.25: {4: Match(7, 0.9)}}),
    ]

    log_probs = []
    for scene, proposal, key in [(0, 3, ("a", 4)), (1, 7, ("b", 4))]:
        prompt = network.prompt(located.found, torch.tensor([scene]), torch.tensor([proposal]))
        for reference in references[key]:
            decoding = network.decoder.begin(prompt, 1, forks=False)
            for word in [*network.decoder.tokenizer.encode(reference), EOS]:
                log_probs.append(decoding.log_probs[0, 0, word])
                decoding.extend(torch.tensor([[word]]), None)

    surprises = likelihood.reference_surprises(network, located, scenes, references)
    assert likelihood.cross_entropy(surprises) == pytest.approx(
        -torch.stack(log_probs).mean().item(), rel=1e-5
    )
    assert likelihood.cross_entropy([]) is None


def test_results_hold_a_cross_entropy_that_falls_with_training(rooms, tmp_path):
    def validated(rate):
        evaluation = Evaluation(meteor=False, cross_entropy=True, boxes="truth", decoding="greedy")
        folder = fit(
            tiny_module("bica"), rooms, tmp_path, Schedule(mle=Phase(1, 3, rate)), evaluation=evaluation
        )
        return results(folder)["cross_entropy@0.25"]

    assert validated(1e-2) < validated(0.0) - 0.1
