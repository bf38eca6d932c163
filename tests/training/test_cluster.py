"""A cluster's habits: signals at any moment, requeued jobs, and file systems without flock."""

import errno
import fcntl
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks
from tests.saboteurs import Signal
from tests.tiny import fit_args, refused, results, room_data, run, tiny_module, weights
from tests.training.watching import Scripted

from densecap3d import InputError
from densecap3d.cli.main import main
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.data.rooms.folder import replace_contents
from densecap3d.formats import locks
from densecap3d.multiview.store import open_features
from densecap3d.text.vocabulary import Vocabulary
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.folder import RunFolder
from densecap3d.training.options import resolve
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule
from densecap3d.training.trainer import make_trainer

STOPPED = str(128 + signal.SIGTERM)


def trainer_in(root, schedule=None, *added, evaluation=None, **options):
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    evaluation = evaluation or Evaluation(meteor=False)
    return make_trainer(
        schedule, evaluation, callbacks=list(added), default_root_dir=root, **quiet, **options
    )


@pytest.fixture(scope="module")
def data(rooms, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return lambda: room_data(rooms, cache, eval_batch_size=1)


# Signals.


@pytest.mark.parametrize(
    ("command", "hook"),
    [
        ("validate", "setup"),
        ("validate", "on_validation_batch_start"),
        ("test", "on_test_batch_start"),
        ("predict", "on_predict_batch_start"),
    ],
)
def test_a_signal_ends_an_evaluation_at_once_and_says_so(data, tmp_path, command, hook):
    module = tiny_module("bica").build(Vocabulary.from_captions([["a", "chair"]]))
    module.has_weights = module.can_caption = True
    earlier, sender = signal.getsignal(signal.SIGTERM), Signal(hook, signal.SIGTERM)
    trainer = trainer_in(tmp_path, None, sender)
    with pytest.raises(SystemExit, match=STOPPED):
        getattr(trainer, command)(module, datamodule=data())
    assert sender.calls == 1
    assert (
        not trainer.received_sigterm
    )  # Lightning's handler would make several processes wait for each other
    assert not [*tmp_path.rglob("results.json"), *tmp_path.rglob("submission.zip")]
    assert signal.getsignal(signal.SIGTERM) == earlier


def test_a_signal_before_the_first_step_is_no_success(data, tmp_path, monkeypatch):
    def train_dataloader(self):
        os.kill(os.getpid(), signal.SIGTERM)
        raise AssertionError("the run went on")

    monkeypatch.setattr(ScanDataModule, "train_dataloader", train_dataloader)
    with pytest.raises(SystemExit, match=STOPPED):
        trainer_in(tmp_path, Schedule(Phase(1, 5))).fit(tiny_module("bica"), datamodule=data())


@pytest.mark.parametrize(
    ("hook", "count", "batch_size", "saved_at"),
    [
        ("on_validation_batch_start", 1, 4, 5),
        ("on_after_backward", 6, 4, 5),  # the step before the validation
        ("on_validation_batch_start", 1, 10, 1),  # epochs of one step
    ],
)
def test_a_signal_does_not_wait_for_a_validation_and_costs_one_step(
    data, tmp_path, hook, count, batch_size, saved_at
):
    def fit(root, *added):
        schedule = Schedule(Phase(2, batch_size, 1e-2), Phase(1, 10))
        trainer = trainer_in(tmp_path / root, schedule, callbacks.EMAWeightAveraging(decay=0.5), *added)
        trainer.fit(tiny_module("bica"), datamodule=data(), ckpt_path="last")
        return tmp_path / root / "run-001"

    with pytest.raises(SystemExit, match=STOPPED):
        fit("stopped", Signal(hook, signal.SIGTERM, count))
    stopped = torch.load(tmp_path / "stopped/run-001/checkpoints/last.ckpt")
    assert (stopped["global_step"], stopped["callbacks"]["Schedule"]["progress"]["last"]) == (saved_at, {})
    resumed, unbroken = fit("stopped"), fit("unbroken")
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    assert results(resumed)["phases"] == results(unbroken)["phases"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_a_signal_ends_any_other_command_with_one_line_and_no_litter(tmp_path, monkeypatch, capsys, name):
    number = signal.Signals[name]
    monkeypatch.setattr("densecap3d.data.rooms.folder.Stage.write", lambda *_: os.kill(os.getpid(), number))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(SystemExit, match=str(128 + number)):
        main(["synth", str(tmp_path), "--scenes=2"])
    signal.signal(signal.SIGINT, earlier)
    assert capsys.readouterr().err.strip() == f"densecap3d synth: stopped by {name}"
    assert [path.name for path in tmp_path.iterdir()] == [".synth.lock"]


# Requeued jobs.


def test_a_requeued_job_repeats_its_command(rooms, tmp_path, capsys):
    job = [*fit_args("bica", rooms, tmp_path, (1, 0, 0)), "--ckpt_path=last"]
    (tmp_path / "root.yaml").write_text(f"trainer: {{default_root_dir: {tmp_path / 'runs'}}}")
    validate = ["validate", f"--config={tmp_path / 'root.yaml'}", "--ckpt_path=last"]
    assert f"no run under {tmp_path / 'runs'}" in refused(validate, capsys)

    older = run([*job, "--trainer.max_steps=1"], tmp_path)
    folder = shutil.copytree(older, older.with_name("run-1000"))
    older.with_name("run-1001").mkdir()  # a job that was killed before its first checkpoint
    run(job, tmp_path)
    assert (results(older)["finished"], results(folder)["finished"]) == (False, True)
    run(validate, tmp_path)
    assert results(older.with_name("run-1002"))["checkpoint"]["file"] == f"{folder}/checkpoints/last.ckpt"


def test_model_checkpoint_keeps_its_ranking_under_a_relative_root(data, tmp_path, monkeypatch):
    def fit(*scores, **options):
        saver = callbacks.ModelCheckpoint(monitor="val/map@0.5", mode="max", save_top_k=2, filename="{step}")
        schedule = Schedule(Phase(4, 10), validate_every=1)
        trainer = trainer_in("runs", schedule, saver, evaluation=Scripted(*scores), **options)
        trainer.fit(tiny_module("bica"), datamodule=data(), ckpt_path="last")
        return saver

    monkeypatch.chdir(tmp_path)
    fit(9, 2, max_epochs=2)
    assert Path(fit(5, 1).best_model_path).stem == "step=1"
    assert {path.stem for path in tmp_path.rglob("step=*")} == {"step=1", "step=3"}


# Locks.


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(request, monkeypatch):
    def flock(*args):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.3)


def test_without_flock_a_living_holder_keeps_its_lock_and_a_dead_one_loses_it(tmp_path, no_flock):
    first = RunFolder(tmp_path)
    home = first.open(None)
    first.write("config.yaml", "text")
    with pytest.raises(InputError, match="another process is running"):
        RunFolder(tmp_path).open(home)
    left_behind = (home / ".lock.lease").read_text().replace(os.uname().nodename, "another-node")
    first.close()

    (home / ".lock.lease").write_text(left_behind)
    second = RunFolder(tmp_path)
    assert second.open(home) == home
    second.close()


def test_without_flock_synth_and_multiview_lock_and_clean_up(tmp_path, no_flock):
    for _ in range(2):
        with replace_contents(tmp_path / "rooms") as stage:
            stage.write("room.txt", ["a room"])
    with open_features(tmp_path / "features.h5", "weights") as store:
        store.add("scan", torch.ones(2, 3).numpy(), {})
        with pytest.raises(InputError, match="another run is writing"), open_features(store.path, "weights"):
            pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["features.h5", "rooms"]
    assert (tmp_path / "rooms/room.txt").read_text() == "a room"


# Notebooks, whose workers are forked.


def test_choosing_the_precision_for_two_gpus_does_not_start_cuda(monkeypatch):
    asked_here = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: asked_here.append(True))
    assert resolve({"devices": 2, "strategy": "ddp_notebook"})["precision"] == "16-mixed"
    with monkeypatch.context() as notebook:
        notebook.setattr("sys.ps1", ">>> ", raising=False)
        assert resolve({"devices": 2})["precision"] == "16-mixed"
        assert resolve({"devices": 2, "precision": "bf16-mixed"})["precision"] == "bf16-mixed"
    assert not asked_here
    resolve({"devices": 2})  # a script may have used CUDA already, so it must not fork
    assert asked_here


def test_two_forked_workers_hand_their_weights_to_the_notebook(data, tmp_path):
    module = tiny_module("bica")
    trainer = trainer_in(tmp_path, Schedule(mle=Phase(1, 5)), devices=2, strategy="ddp_notebook")
    trainer.fit(module, datamodule=data())
    torch.testing.assert_close(module.state_dict(), weights(tmp_path / "run-001"), rtol=0, atol=0)
    assert module.can_caption
    trainer.validate(module, datamodule=data(), ckpt_path="best", verbose=False)
    assert results(tmp_path / "run-002")["ar@0.25"] == results(tmp_path / "run-001")["ar@0.25"]
