"""Each of Lightning's stock callbacks has its documented effect, or is refused."""

from functools import partial

import pytest
import torch
from lightning.pytorch import callbacks
from tests.tiny import logged, results, room_data, weights
from tests.training.watching import Scripted, columns

from densecap3d import InputError
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.data.sampling import Plan
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule


class Writer(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        self.written = prediction


REFUSED_CALLBACKS = {
    "BaseFinetuning": (callbacks.BaseFinetuning, "frozen"),
    "BackboneFinetuning": (callbacks.BackboneFinetuning, "frozen"),
    "BatchSizeFinder": (callbacks.BatchSizeFinder, "batch_size"),
    "LearningRateFinder": (callbacks.LearningRateFinder, "<phase>.lr"),
    "StochasticWeightAveraging": (partial(callbacks.StochasticWeightAveraging, 0.1), "schedule.<phase>"),
    "OnExceptionCheckpoint": (partial(callbacks.OnExceptionCheckpoint, "."), "saving.minutes"),
    "ModelPruning": (partial(callbacks.ModelPruning, "l1_unstructured"), "model.network"),
    "ModelCheckpoint": (partial(callbacks.ModelCheckpoint, save_last=True), "saving.minutes"),
    "EarlyStopping": (partial(callbacks.EarlyStopping, "val/cider@0.5"), "which no phase logs"),
}
OBSERVERS = {
    "LearningRateMonitor": (callbacks.LearningRateMonitor, "lr-Adam"),
    "DeviceStatsMonitor": (callbacks.DeviceStatsMonitor, "DeviceStatsMonitor"),
    "ThroughputMonitor": (
        partial(callbacks.ThroughputMonitor, lambda batch: len(batch.points)),
        "train/samples",
    ),
}
SHOWN = {
    "ModelSummary": "Params",
    "RichModelSummary": "Params",
    "TQDMProgressBar": "Epoch 1",
    "RichProgressBar": "Epoch 1",
}
BELOW = {"WeightAveraging", "EMAWeightAveraging", "GradientAccumulationScheduler", "Timer", "LambdaCallback"}


BELOW |= {"SpikeDetection", "BasePredictionWriter"}


def test_every_stock_callback_is_walked():
    bases = {"Callback", "Checkpoint", "ProgressBar"}
    assert {*REFUSED_CALLBACKS, *OBSERVERS, *SHOWN, *BELOW, *bases} == set(callbacks.__all__)


@pytest.mark.parametrize("name", REFUSED_CALLBACKS)
def test_a_callback_is_refused_with_our_settings_name(train, name):
    with pytest.raises(InputError, match=REFUSED_CALLBACKS[name][1]):
        train(REFUSED_CALLBACKS[name][0]())


def test_callbacks_that_watch_log_their_numbers(train):
    folder, _ = train(*(make() for make, _ in OBSERVERS.values()), log_every_n_steps=1)
    assert all(column in columns(folder) for _, column in OBSERVERS.values())


@pytest.mark.parametrize("name", SHOWN)
def test_a_summary_or_a_bar_is_shown(train, name, capsys, caplog):
    train(getattr(callbacks, name)(), enable_progress_bar=True)
    assert SHOWN[name] in capsys.readouterr().out + caplog.text


def test_accumulation_follows_its_scheduler_and_hooks_are_called(train):
    steps, spikes = [], callbacks.SpikeDetection(warmup=100)
    hook = callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, _: steps.append(trainer.global_step))
    train(callbacks.GradientAccumulationScheduler({1: 2}), hook, spikes)
    assert steps == [2, 3]
    assert spikes.running_mean.compute() > 0


def test_a_timer_that_stops_half_accumulated_gradients_still_saves(train):
    folder, watch = train(
        callbacks.Timer({"microseconds": 1}), schedule=Schedule(Phase(1, 2)), accumulate_grad_batches=2
    )
    assert (len(watch.batches), torch.load(folder / "checkpoints/last.ckpt")["global_step"]) == (2, 1)


def test_a_prediction_writer_gets_the_proposals(train, rooms, tmp_path):
    _, watch = train(writer := Writer(), schedule=Schedule(mle=Phase(1, 10)))
    watch.trainer.predict(watch.trainer.lightning_module, datamodule=room_data(rooms, tmp_path / "cache"))
    assert [len(scene.captions) for scene in writer.written] == [scene.kept.sum() for scene in writer.written]


@pytest.mark.parametrize(
    ("average", "validates"),
    [
        (callbacks.WeightAveraging, True),
        (partial(callbacks.EMAWeightAveraging, decay=0.5), True),
        (partial(callbacks.EMAWeightAveraging, decay=0.5), False),
    ],
)
def test_averaged_weights_are_the_ones_validated_and_kept(train, average, validates, monkeypatch):
    if not validates:  # as with an empty val.txt
        monkeypatch.setattr(ScanDataModule, "_eval_plan", lambda *_: Plan([], 1, 0, 1))
    name, steps = "network.detector.class_head.output.bias", []
    keep = callbacks.LambdaCallback(
        on_train_batch_end=lambda _, module, *rest: steps.append(module.state_dict()[name].clone())
    )
    frozen = Phase(1, 5, frozen=("detector",))
    folder, _ = train(average(), keep, schedule=Schedule(Phase(1, 3, 1e-2), frozen))
    shares = [1 / 4] * 4 if average is callbacks.WeightAveraging else [1 / 8, 1 / 8, 1 / 4, 1 / 2]
    expected = sum(share * value for share, value in zip(shares, steps, strict=False))
    for kept in ("best-detect", "best-mle", "last"):
        torch.testing.assert_close(weights(folder, kept)[name], expected)
    assert not torch.allclose(steps[3], expected)


def test_a_running_average_starts_anew_in_each_phase(train):
    name, steps = "network.decoder.blocks.0.expand.weight", []
    keep = callbacks.LambdaCallback(
        on_train_batch_end=lambda _, module, *rest: steps.append(module.state_dict()[name].clone())
    )
    folder, _ = train(callbacks.WeightAveraging(), keep, schedule=Schedule(Phase(1, 5), Phase(1, 5, 1e-2)))
    torch.testing.assert_close(weights(folder, "best-mle")[name], (steps[2] + steps[3]) / 2)


def test_model_checkpoint_saves_in_epochs_that_do_not_validate(train):
    saver = callbacks.ModelCheckpoint(every_n_epochs=2, save_top_k=-1, filename="{epoch}")
    folder, _ = train(saver, schedule=Schedule(Phase(5, 10)))
    assert {path.stem for path in folder.glob("checkpoints/epoch*")} == {"epoch=1", "epoch=3"}


def test_a_phase_that_its_loss_stops_early_is_validated(train):
    stopper = callbacks.EarlyStopping("detect/loss", min_delta=1000, patience=2)
    folder, _ = train(stopper, schedule=Schedule(Phase(5, 10)))
    assert (results(folder)["checkpoint"]["epoch"], len(logged(folder, "val/map@0.5"))) == (3, 1)


@pytest.mark.parametrize(
    ("monitor", "message"), [("val/cider", "no phase logs"), ("val_loss", "val/map@0.5")]
)
def test_a_monitor_that_nothing_logs_is_named(train, monitor, message):
    with pytest.raises(InputError, match=message):
        train(callbacks.EarlyStopping(monitor), schedule=Schedule(mle=Phase(2, 10), validate_every=1))


def test_model_checkpoint_keeps_the_best_validated_weights_in_the_runs_folder(train):
    savers = [
        callbacks.ModelCheckpoint(
            monitor=f"val/{name}@0.5", mode="max", save_top_k=2, filename=name + "-{step}"
        )
        for name in ("map", "cider")
    ]
    schedule = Schedule(Phase(6, 5), Phase(1, 5), validate_every=4)  # after every second epoch
    folder, _ = train(*savers, schedule=schedule, evaluation=Scripted(5, 9, 1, 3))
    names = {path.stem for path in folder.glob("checkpoints/*step*")}
    assert names == {"map-step=4", "map-step=8", "cider-step=14"}
    torch.testing.assert_close(weights(folder, "map-step=8"), weights(folder, "best-detect"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stopper", "epochs"),
    [
        ({"monitor": "val/map@0.5", "mode": "max"}, {"detect": 3, "mle": 2}),
        ({"monitor": "val/cider@0.5", "mode": "max"}, {"detect": 4, "mle": 2}),
        ({"monitor": "detect/loss", "min_delta": 1000}, {"detect": 2, "mle": 3}),
    ],
)
def test_early_stopping_ends_a_phase_and_not_the_run(train, stopper, epochs):
    schedule = Schedule(Phase(4, 10), Phase(3, 10), validate_every=1)
    scores = Scripted(5, 6, 4, 3, 2, 1, 0)
    folder, _ = train(callbacks.EarlyStopping(patience=1, **stopper), schedule=schedule, evaluation=scores)
    assert (results(folder)["epochs"], results(folder)["finished"]) == (epochs, True)
