"""The code that a GPU runs, on a CPU: fixed shapes, CUDA's autocast rules, and the compiled step."""

import copy
import os
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from benchmarks import counts
from benchmarks.emulation import as_on_a_gpu
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import move_data_to_device
from tests.cuda_graphs import Graph, emulate_graphs
from tests.steps import check_same_steps
from tests.tiny import built_with_batch, fit, fit_args, launch, results, tiny_module, weights

from densecap3d.objectives import SelfCritical
from densecap3d.ops import assignment, points, shapes
from densecap3d.training.compilation import Compilation
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule

MODELS = pytest.mark.parametrize("model", ["bica", "bica-fast", "spacap3d", "vote2cap-pp"])
PHASES = {"detect": ("detection",), "mle": ("detection", "caption"), "scst": ("scst",)}


class Shapes(Callback):
    def __init__(self):
        self.types, self.shapes = set(), set()

    def on_train_batch_start(self, trainer, module, batch, index):
        self.shapes.add((batch.center.shape[1], len(batch.caption_words)))


class ShapesAndTypes(Shapes):
    def on_train_start(self, trainer, module):
        self.start = copy.deepcopy(module.state_dict())
        module.network.decoder.blocks[0].expand.register_forward_hook(
            lambda *call: self.types.add(call[2].dtype)
        )


@MODELS
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_every_model_trains_in_half_precision(rooms, tmp_path, caplog, model, half):
    scaler = torch.amp.GradScaler("cpu", init_scale=8) if half is torch.float16 else None
    precision, seen = MixedPrecision("16-mixed" if scaler else "bf16-mixed", "cpu", scaler), ShapesAndTypes()
    optimizer = "muon" if model == "bica-fast" else "adam"
    schedule = Schedule(*[Phase(1, 2, 1e-3)] * 3, weight_decay=0, optimizer=optimizer)
    with as_on_a_gpu():
        folder = fit(
            tiny_module(model), rooms, tmp_path, schedule, seen, plugins=[precision], limit_train_batches=2
        )
    assert (seen.types, seen.shapes) == ({half}, {(32, 0), (32, 32)})
    assert not [message for message in caplog.messages if "not finite" in message]
    name = "network.decoder.blocks.0.expand.weight"
    stages = [seen.start[name], *(weights(folder, f"best-{phase}")[name] for phase in PHASES)]
    assert [torch.equal(*pair) for pair in pairwise(stages)] == [True, False, False]
    assert all(value.isfinite().all() for value in weights(folder).values())


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_the_box_captioner_trains_and_finds_a_consensus_in_half_precision(rooms, tmp_path, caplog, half):
    scaler = torch.amp.GradScaler("cpu", init_scale=8) if half is torch.float16 else None
    precision, seen = MixedPrecision("16-mixed" if scaler else "bf16-mixed", "cpu", scaler), ShapesAndTypes()
    schedule, name = (
        Schedule(mle=Phase(1, 4, 1e-3), weight_decay=0),
        "network.detector.colors.linears.0.weight",
    )
    with as_on_a_gpu():
        folder = fit(tiny_module("boxes"), rooms, tmp_path, schedule, seen, plugins=[precision])
    assert (seen.types, results(folder)["decoding"]) == ({half}, "consensus")
    assert not [message for message in caplog.messages if "not finite" in message]
    assert not torch.equal(seen.start[name], weights(folder)[name])


def in_float64(batch):
    """In which no rounding decides a maximum or a ReLU, so that gradients can be compared closely."""
    return replace(
        batch,
        **{name: v.double() for name, v in vars(batch).items() if getattr(v, "dtype", 0) == torch.float32},
    )


def without_dropout(model, rooms, cache):
    module, batch = built_with_batch(tiny_module(model), rooms, cache)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    module.noise = lambda boxes, classes: boxes
    module.objectives["scst"] = SelfCritical(beams=2, objects=4)
    module.objectives["scst"].setup(room_references(batch))
    return module.double(), in_float64(batch)


def room_references(batch):
    return {
        key: [tuple("this is a red chair . it is next to the door"[row:].split())]
        for row, key in enumerate(batch.caption_keys)
    }


def outcome(module, losses, batch, objectives):
    module.zero_grad()
    module.network.detector.requires_grad_("detection" in objectives)
    torch.manual_seed(0)
    total, terms = losses(batch, objectives)
    total.backward()
    return terms, {name: value.grad for name, value in module.named_parameters() if value.grad is not None}


@pytest.mark.parametrize("model", ["bica", "spacap3d", "vote2cap-pp", "boxes"])
def test_padded_batches_give_the_losses_and_gradients_of_ragged_ones(rooms, tmp_path, monkeypatch, model):
    module, ragged = without_dropout(model, rooms, tmp_path)
    phases = list(PHASES.values())[model == "boxes" :]
    expected = [outcome(module, module.losses, ragged, objectives) for objectives in phases]
    monkeypatch.setattr(shapes, "FIXED_EVERYWHERE", True)
    _, padded = built_with_batch(tiny_module(model), rooms, tmp_path)
    assert len(padded.caption_words) > len(ragged.caption_words)
    found = [outcome(module, module.losses, in_float64(padded), objectives) for objectives in phases]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("model", ["bica", "spacap3d"])
def test_compiled_steps_give_the_losses_and_gradients_of_eager_ones(rooms, tmp_path, monkeypatch, model):
    """DENSECAP3D_TEST_COMPILER=inductor generates the kernels too, which takes minutes."""
    monkeypatch.setattr(shapes, "FIXED_EVERYWHERE", True)
    compiled = Compilation(True, os.environ.get("DENSECAP3D_TEST_COMPILER", "aot_eager"))
    check_same_steps(model, rooms, tmp_path, compiled, epochs=1, limit_train_batches=1)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("model", ["bica-fast", "spacap3d"])
def test_replayed_steps_give_the_losses_and_gradients_of_eager_ones(rooms, tmp_path, monkeypatch, model):
    replayed, before = Compilation(True), Graph.replays
    emulate_graphs(monkeypatch, lambda: replayed.module)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    check_same_steps(model, rooms, tmp_path, replayed, epochs=1)
    assert Graph.replays - before == 3 * 3 * 2  # in each phase, all steps but the first, forward and backward


def test_a_compiled_run_of_two_processes_resumes_as_an_unbroken_one(rooms, tmp_path):
    def compiled(folder, *flags):
        args = [
            *fit_args("spacap3d", rooms, folder, (2, 0, 0)),
            "--config=compile",
            "--compile.backend=eager",
        ]
        done = launch([*args, "--trainer.devices=2", "--schedule.detect.batch_size=5", *flags])
        assert done.returncode == 0, done.stderr
        return folder / "runs/run-001"

    unbroken, folder = compiled(tmp_path / "whole"), compiled(tmp_path, "--trainer.max_steps=1")
    compiled(tmp_path, f"--ckpt_path={folder / 'checkpoints/last.ckpt'}")
    torch.testing.assert_close(weights(folder), weights(unbroken), rtol=0, atol=0)


def test_a_step_of_bica_stays_within_its_counts(rooms, tmp_path):
    phases = counts.eager_operations("bica", rooms, tmp_path)
    assert [phase["host reads"] for phase in phases.values()] == [0, 0, 1]
    assert 1000 < phases["mle"].total() <= 3200
    assert phases["scst"]["topk"] > 3 * 32  # the search ran to its limit
    assert phases["scst"].total() <= 4500


def test_a_phase_compiles_only_in_its_first_step(rooms, tmp_path, monkeypatch):
    """Later steps have other counts of captions and boxes, or fewer scenes, and a validation follows."""
    monkeypatch.setattr("densecap3d.data.dataset.BUCKET", 2)
    compilations, seen = counts.Compilations(), Shapes()
    torch.compiler.reset()
    compile = Compilation(True, compilations.backend)
    fit(tiny_module("bica"), rooms, tmp_path, Schedule(mle=Phase(2, 3)), compilations, seen, compile=compile)
    assert len(seen.shapes) > 3
    assert compilations.steps == {"mle": {0}}
    assert not shapes.FIXED_EVERYWHERE


def test_no_batch_is_built_and_thrown_away(rooms, tmp_path):
    assert counts.batches_thrown_away(rooms, tmp_path) == 0


@pytest.mark.parametrize("model", [*MODELS.args[1], "boxes"])
def test_no_value_is_read_but_by_the_matching(rooms, tmp_path, monkeypatch, model):
    """A meta tensor has no values, so any other read by the host would raise."""
    module, batch = built_with_batch(tiny_module(model), rooms, tmp_path)
    module, batch = module.to("meta"), move_data_to_device(batch, torch.device("meta"))
    monkeypatch.setattr(points, "select", lambda device: (MetaKernels, device))
    monkeypatch.setattr(assignment, "_solve", lambda cost: cost[..., 0].long())
    module.losses(batch).total.backward()
    assert all(value.grad is not None for value in module.network.decoder.parameters())


class MetaKernels:
    farthest_point_sample = staticmethod(lambda xyz, count: xyz.new_empty(len(xyz), count).long())
    ball_query = staticmethod(
        lambda xyz, centers, radius, count: xyz.new_empty(*centers.shape[:2], count).long()
    )
