"""Each of the Trainer's arguments and stock callbacks has its documented effect, or is refused."""

import csv
import inspect
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from tests.tiny import built_with_batch, fit, logged, results, room_data, tiny_arguments, tiny_module, weights
from tests.training.extras import WithHeads, WithScheduler

from densecap3d import InputError
from densecap3d.objectives import Objective
from densecap3d.training import BiCAModule
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule
from densecap3d.training.trainer import make_trainer


class Watch(Callback):
    """What a run did, as Lightning's hooks show it."""

    def __init__(self):
        self.batches, self.validations, self.inference, self.anomaly, self.modes = [], [], set(), set(), set()

    def on_train_start(self, trainer, module):
        self.trainer, self.start = (
            trainer,
            {name: value.clone() for name, value in module.state_dict().items()},
        )

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)
        self.modes.add((torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark))

    def on_before_backward(self, trainer, module, loss):
        self.anomaly.add(torch.is_anomaly_enabled())

    def on_validation_batch_start(self, trainer, module, batch, index, dataloader_idx=0):
        self.validations.append(trainer.sanity_checking)
        self.inference.add(torch.is_inference_mode_enabled())

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start


class Scripted(Evaluation):
    """Gives these scores in turn."""

    def __init__(self, *scores):
        super().__init__(meteor=False)
        self.scores = iter(scores)

    def _score(self, scenes):
        names = ["map@0.5", "cider@0.5"][: 1 + self.captions]
        return super()._score(scenes) | dict.fromkeys(names, next(self.scores))


@pytest.fixture
def train(rooms, tmp_path):
    """Two epochs of two steps, unless a schedule is given. Returns the folder and a `Watch`."""

    def train(*added, schedule=None, module=None, **options):
        schedule, watch = schedule or Schedule(Phase(2, 5, 1e-2)), Watch()
        return fit(module or tiny_module("bica"), rooms, tmp_path, schedule, watch, *added, **options), watch

    yield train
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = False


def columns(folder):
    with (folder / "metrics.csv").open() as file:
        return " ".join(next(csv.reader(file)))


class MarkingIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint | {"marked": True}, path)


EFFECTS = {
    "max_epochs": (1, lambda folder, watch: len(watch.batches) == 2),
    "max_steps": (3, lambda folder, watch: len(watch.batches) == 3),
    "max_time": ({"microseconds": 1}, lambda folder, watch: len(watch.batches) == 1),
    "fast_dev_run": (
        True,
        lambda folder, watch: (len(watch.batches), len(watch.validations), folder) == (1, 1, None),
    ),
    "limit_train_batches": (1, lambda folder, watch: len(watch.batches) == 2),
    "limit_val_batches": (0, lambda folder, watch: not watch.validations),
    "overfit_batches": (1, lambda folder, watch: torch.equal(*(batch.points for batch in watch.batches))),
    "num_sanity_val_steps": (1, lambda folder, watch: watch.validations == [True, False]),
    "log_every_n_steps": (1, lambda folder, watch: len(logged(folder, "detect/loss")) == 4),
    "accumulate_grad_batches": (2, lambda folder, watch: watch.trainer.global_step == 2),
    "precision": ("bf16-mixed", lambda folder, watch: results(folder)["precision"] == "bf16-mixed"),
    "logger": (False, lambda folder, watch: not (folder / "metrics.csv").exists()),
    "enable_checkpointing": (False, lambda folder, watch: not (folder / "checkpoints").exists()),
    "enable_model_summary": (False, lambda folder, watch: "Summary" not in str(watch.trainer.callbacks)),
    "deterministic": (True, lambda folder, watch: watch.modes == {(True, False)}),
    "benchmark": (True, lambda folder, watch: watch.modes == {(False, True)}),
    "detect_anomaly": (True, lambda folder, watch: watch.anomaly == {True}),
    "profiler": (
        "simple",
        lambda folder, watch: any(
            "training_step" in key for key in watch.trainer.profiler.recorded_durations
        ),
    ),
    "plugins": (
        [MarkingIO()],
        lambda folder, watch: torch.load(folder / "checkpoints/best-detect.ckpt")["marked"],
    ),
    "use_distributed_sampler": (
        True,
        lambda folder, watch: len(watch.batches) == 4,
    ),  # scenes are shared out anyway
}
REFUSED = {
    "min_epochs": (5, "schedule.<phase>.epochs"),
    "min_steps": (5, "schedule.<phase>.epochs"),
    "val_check_interval": (0.5, "schedule.validate_every"),
    "check_val_every_n_epoch": (2, "schedule.validate_every"),
    "gradient_clip_val": (1, "schedule.clip"),
    "gradient_clip_algorithm": ("value", "schedule.clip"),
    "reload_dataloaders_every_n_epochs": (2, "schedule.<phase>"),
    "barebones": (True, "trainer.logger"),
    "model_registry": ("mine", "trainer.default_root_dir"),
}
IN_OTHER_TESTS = {
    *(
        "accelerator",
        "strategy",
        "devices",
        "num_nodes",
        "default_root_dir",
    ),  # test_resume.py, test_configs.py
    *("callbacks", "limit_test_batches", "limit_predict_batches", "inference_mode", "enable_progress_bar"),
    *("sync_batchnorm", "enable_autolog_hparams"),
}


def test_every_argument_of_the_trainer_is_walked():
    assert {*EFFECTS, *REFUSED, *IN_OTHER_TESTS} == inspect.signature(Trainer).parameters.keys()


@pytest.mark.parametrize("name", EFFECTS)
def test_an_argument_has_its_effect(train, name):
    value, happened = EFFECTS[name]
    assert happened(*train(**{name: value}))


@pytest.mark.parametrize("name", REFUSED)
def test_an_argument_is_refused_with_our_settings_name(name):
    with pytest.raises(InputError, match=f"trainer.{name} is not used: .*{REFUSED[name][1]}"):
        make_trainer(**{name: REFUSED[name][0]})


def test_the_limits_of_test_and_predict_and_each_commands_own_folder(train, rooms, tmp_path):
    options = {"limit_test_batches": 1, "limit_predict_batches": 1, "inference_mode": False}
    folder, watch = train(schedule=Schedule(mle=Phase(1, 10)), **options)
    fitted, trainer, watch.validations = results(folder), watch.trainer, []
    for command in (trainer.test, trainer.predict):
        command(
            trainer.lightning_module,
            datamodule=room_data(rooms, tmp_path / "cache", eval_batch_size=1, eval_seeds=2),
            ckpt_path="best",
        )
    assert (len(watch.validations), watch.inference) == (2, {False})
    assert results(folder) == fitted
    assert results(tmp_path / "run-002")["scenes"] == 1
    assert (tmp_path / "run-003/submission.zip").exists()


@pytest.mark.parametrize("wanted", [True, False])
def test_another_logger_gets_the_settings_and_the_numbers(train, tmp_path, wanted):
    train(logger=(logger := CSVLogger(tmp_path, "mine")), enable_autolog_hparams=wanted)
    assert ("schedule.detect.lr" in logger.experiment.hparams) == wanted
    assert "val/map@0.5" in logger.experiment.metrics_keys


def test_the_terminal_says_where_the_run_stands(train, capsys, caplog):
    folder, _ = train(schedule=Schedule(Phase(2, 5), Phase(3, 5)), enable_progress_bar=True)
    shown = capsys.readouterr().out
    assert f"This run is in {folder}" in caplog.text
    for text in (
        "detect 2/2",
        "mle 1/3",
        "run left=0:00:",
        "detect, epoch 2 of 2: map@0.25 ",
        "mle, epoch 3 of 3: cider@0.5 ",
    ):
        assert text in shown


def test_synchronised_batch_norm_normalises_the_channels(rooms, tmp_path):
    module, batch = built_with_batch(tiny_module("spacap3d", dropout=0.0), rooms, tmp_path)
    expected = module.losses(batch).terms
    module.network = torch.nn.SyncBatchNorm.convert_sync_batchnorm(module.network)
    torch.testing.assert_close(module.losses(batch).terms, expected, rtol=1e-3, atol=1e-4)


# Callbacks.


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
    "average", [callbacks.WeightAveraging, partial(callbacks.EMAWeightAveraging, decay=0.5)]
)
def test_averaged_weights_are_the_ones_validated_and_kept(train, average):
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


# The module.


def test_a_modules_own_optimiser_and_scheduler_start_anew_in_each_phase(train):
    folder, _ = train(
        module=WithScheduler(**tiny_arguments("bica")), schedule=Schedule(Phase(3, 10), Phase(2, 10))
    )
    assert logged(folder, "lr/all") == [0.5, 0.25, 0.125, 0.5, 0.25]


@pytest.mark.parametrize("optimizer", ["adam", torch.optim.Adam, torch.optim.SGD])
def test_the_weight_decay_is_decoupled_with_any_optimiser(train, optimizer):
    def flatten_the_loss(trainer, module):
        for value in module.parameters():
            if value.grad is not None:
                value.grad.fill_(0)

    schedule = Schedule(Phase(1, 10, 0.1), weight_decay=0.5, optimizer=optimizer)
    folder, watch = train(callbacks.LambdaCallback(on_after_backward=flatten_the_loss), schedule=schedule)
    name, group = "network.detector.class_head.output.weight", watch.trainer.optimizers[0].param_groups[0]
    torch.testing.assert_close(weights(folder)[name], 0.95 * watch.start[name])
    assert group["weight_decay"] == 0 or group["decoupled_weight_decay"]


def test_added_heads_train_and_a_layer_frozen_in_code_stays_frozen(train):
    schedule = Schedule(Phase(1, 5), Phase(1, 5, frozen=("head",)), validate_every=1)
    folder, watch = train(module=WithHeads(**tiny_arguments("bica")), schedule=schedule, log_every_n_steps=1)
    for phase in ("best-detect", "best-mle"):
        moved = {
            name
            for name, value in weights(folder, phase).items()
            if not torch.equal(value, watch.start[name])
        }
        assert {"head.weight", "network.extra.weight"} < moved
        assert "network.detector.voting.mlp.output.weight" not in moved
    assert torch.equal(
        weights(folder, "best-detect")["head.weight"], weights(folder, "best-mle")["head.weight"]
    )
    assert logged(folder, "detect/new")
    assert set(logged(folder, "mine")) == {7}


def test_a_loaded_module_is_the_trained_one_and_its_network_can_be_called(train):
    folder, watch = train(schedule=Schedule(mle=Phase(1, 10)))
    loaded = BiCAModule.load_from_checkpoint(folder / "checkpoints/best-mle.ckpt").eval()
    points, trained = watch.batches[0].points, watch.trainer.lightning_module.eval()
    torch.testing.assert_close(
        loaded.network(points).features, trained.network(points).features, rtol=0, atol=0
    )
    assert BiCAModule.load_from_checkpoint(folder / "checkpoints/last.ckpt", points=99).points == 99


class Square(Objective):
    def __init__(self, network):
        super().__init__()
        self.value = torch.nn.Parameter(torch.ones(1))

    def forward(self, outputs, batch):
        return {"square": self.value.square().sum()}


def test_a_module_that_was_validated_first_still_trains_its_own_objective(train, rooms, tmp_path):
    start = train(schedule=Schedule(mle=Phase(1, 10)))[0] / "checkpoints/best-mle.ckpt"
    module = BiCAModule(**tiny_arguments("bica"), init_from=start, objectives={"mine": Square})
    trainer = make_trainer(None, Evaluation(meteor=False), accelerator="cpu", default_root_dir=tmp_path)
    trainer.validate(module, datamodule=room_data(rooms, tmp_path / "cache"))
    folder, _ = train(module=module, schedule=Schedule(mle=Phase(1, 10, objectives=("caption", "mine"))))
    assert logged(folder, "mle/square") == [1]
