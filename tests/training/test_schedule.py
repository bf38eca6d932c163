import copy
from collections import defaultdict

import pytest
import torch
from lightning.pytorch import Callback
from tests.tiny import fit, logged, results, tiny_module, weights

from densecap3d.training.evaluation import Evaluation
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule

FROZEN = ("detector", "context")


class Spy(Callback):
    """Keeps, for each phase, the network at its start and after each epoch, and its steps' settings."""

    def __init__(self):
        self.states, self.steps = defaultdict(list), defaultdict(list)

    def on_train_epoch_start(self, trainer, module):
        if module.phase not in self.states:
            assert not trainer.optimizers[0].state
            self.on_train_epoch_end(trainer, module)

    def on_train_epoch_end(self, trainer, module):
        self.states[module.phase].append(copy.deepcopy(module.network.state_dict()))

    def on_train_batch_start(self, trainer, module, batch, index):
        rates = {group["part"]: group["lr"] for group in trainer.optimizers[0].param_groups}
        self.steps[module.phase].append((len(batch.scene_ids), len(batch.caption_keys) > 0, rates))

    def changed(self, phase):
        first, *_, last = self.states[phase]
        return {name.split(".")[0] for name in first if not torch.equal(first[name], last[name])}


class Scripted(Evaluation):
    """Scores that peak at each phase's first validation."""

    def _score(self, scenes):
        self.calls = getattr(self, "calls", 0) + 1
        return super()._score(scenes) | dict.fromkeys(("map@0.5", "cider@0.5"), 100 - self.calls)


@pytest.mark.parametrize(
    ("model", "captioner"), [("bica", {"prompter", "decoder"}), ("spacap3d", {"decoder", "relations"})]
)
def test_each_phase_trains_its_parts_from_the_best_weights_before(rooms, tmp_path, model, captioner):
    phases = Phase(2, 4, 1e-3), Phase(2, 3, 1e-4, detector_lr=1e-6), Phase(1, 2, 1e-5, frozen=FROZEN)
    spy = Spy()
    run = fit(
        tiny_module(model),
        rooms,
        tmp_path,
        Schedule(*phases, validate_every=1),
        spy,
        evaluation=Scripted(meteor=False),
    )

    assert spy.changed("detect") == {"detector"}
    assert spy.changed("mle") == {*FROZEN, *captioner}
    assert spy.changed("scst") == captioner - {"relations"}
    for before, after in (("detect", "mle"), ("mle", "scst")):
        best = {
            name.removeprefix("network."): value for name, value in weights(run, f"best-{before}").items()
        }
        torch.testing.assert_close(best, spy.states[before][1], rtol=0, atol=0)
        torch.testing.assert_close(best, spy.states[after][0], rtol=0, atol=0)
    assert [steps[0][:2] for steps in spy.steps.values()] == [(4, False), (3, True), (2, True)]
    rates = spy.steps["mle"][0][2]
    assert (rates["detector"], rates["context"], rates["decoder"]) == (1e-6, 1e-4, 1e-4)
    assert results(run)["phases"]["mle"]["checkpoint"]["epoch"] == 1


def test_learning_rates():
    cosine = Phase(100, lr=1.0, final_lr=0.1, warmup_epochs=10)
    assert [cosine.rate("detector", epoch) for epoch in (0, 5, 50, 100)] == pytest.approx(
        [1e-6, 0.5, 0.55, 0.1], rel=1e-5
    )
    held = Phase(100, lr=1.0, final_lr=0.0, hold=0.4)
    assert [held.rate("decoder", epoch) for epoch in (0, 40, 70, 100)] == pytest.approx([1, 1, 0.5, 0])
    stepped = Phase(100, lr=1.0, drops=(0.5, 0.8))
    assert [stepped.rate("decoder", epoch) for epoch in (49, 50, 99)] == pytest.approx([1, 0.1, 0.01])


@pytest.mark.parametrize("model", ["bica", "spacap3d"])
def test_scst_raises_the_reward(rooms, tmp_path, model):
    """On one object, so that the reward moves by learning alone and not by the draw of scenes and points."""
    module = tiny_module(model)
    fit(module, rooms, tmp_path, Schedule(mle=Phase(15, 3, 1e-2, captions="all"), clip=1.0))
    batch = next(iter(module.trainer.datamodule.train_dataloader()))
    batch.caption_keys = batch.caption_keys[:1]
    optimizer, rewards = torch.optim.Adam(module.eval().network.decoder.parameters(), 1e-3), []
    for _ in range(30):
        terms = module.losses(batch, ["scst"]).terms
        optimizer.zero_grad()
        terms["caption"].backward()
        optimizer.step()
        rewards.append(terms["reward"].item())
    assert min(rewards[-3:]) > 1.2 * rewards[0]


@pytest.mark.parametrize("model", ["bica", "spacap3d"])
def test_all_phases_train_in_mixed_precision(rooms, tmp_path, model):
    schedule, spy = Schedule(Phase(1, 6), Phase(1, 6), Phase(1, 6, frozen=FROZEN), weight_decay=0), Spy()
    run = fit(tiny_module(model), rooms, tmp_path, schedule, spy, precision="bf16-mixed")
    first, last = spy.states["scst"]
    assert not torch.equal(first["decoder.blocks.0.expand.weight"], last["decoder.blocks.0.expand.weight"])
    for name in ("detect/loss", "mle/caption", "scst/reward", "scst/baseline", "scst/length"):
        assert len(logged(run, name)) == 1


class Poison(Callback):
    def __init__(self, steps):
        self.steps, self.states = steps, []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.states.append(copy.deepcopy(module.state_dict()))
        if trainer.global_step in self.steps:
            self.scene_ids = batch.scene_ids
            batch.points[..., 4] = torch.nan


@pytest.mark.parametrize(
    ("model", "optimizer"), [("bica", "adam"), ("bica-fast", "muon"), ("spacap3d", "adam")]
)
def test_a_non_finite_step_is_named_and_leaves_no_trace(rooms, tmp_path, caplog, model, optimizer):
    poison, schedule = Poison({1}), Schedule(mle=Phase(1, 3, 1e-3), optimizer=optimizer)
    run = fit(tiny_module(model), rooms, tmp_path, schedule, poison)
    before, after, later = (
        {k: v for k, v in state.items() if v.is_floating_point()} for state in poison.states[1:]
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert not all(torch.equal(later[name], after[name]) for name in after)
    assert all(value.isfinite().all() for value in weights(run).values())
    (message,) = [text for text in caplog.messages if text.startswith("Step skipped")]
    assert "vote" in message
    assert ", ".join(poison.scene_ids) in message


def test_a_run_that_stays_non_finite_stops(rooms, tmp_path):
    with pytest.raises(ValueError, match="diverged, 50 steps in a row"):
        fit(tiny_module("bica"), rooms, tmp_path, Schedule(Phase(20, 1)), Poison(range(1000)))
