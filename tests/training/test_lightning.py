"""Each of the Trainer's arguments and a module's hooks has its documented effect, or is refused."""

import inspect

import pytest
import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from tests.tiny import built_with_batch, logged, results, room_data, tiny_arguments, tiny_module, weights
from tests.training.extras import WithHeads, WithScheduler

from densecap3d import InputError
from densecap3d.objectives import Objective
from densecap3d.training import BiCAModule
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule
from densecap3d.training.trainer import make_trainer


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
