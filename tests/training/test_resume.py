"""Real processes, killed and resumed, alone and in pairs."""

import multiprocessing
import shutil
import signal
from functools import partial

import pytest
import torch
from tests.tiny import data_args, fit_args, launch, logged, results, run, weights

EPOCHS = (2, 2, 2)  # of four steps each; with two processes, of two


def sabotage(name, **settings):
    return [
        f"--trainer.callbacks+=tests.saboteurs.{name}",
        *(f"--trainer.callbacks.{k}={v}" for k, v in settings.items()),
    ]


def assert_same_end(resumed, unbroken):
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    assert results(resumed)["phases"] == results(unbroken)["phases"]


@pytest.mark.parametrize("model", ["bica", "spacap3d"])
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(rooms, tmp_path, model):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    unbroken = run([*fit_args(model, rooms, whole, EPOCHS), "--schedule.validate_every=1"], whole)
    args = [*fit_args(model, rooms, broken, EPOCHS), "--schedule.validate_every=1", "--saving.minutes=0"]
    folder = broken / "runs" / "run-001"
    # Within detection, at the first step of MLE, within MLE, and within SCST.
    for step in (2, 8, 15, 18) if model == "bica" else (13,):
        killed = launch([*args, *sabotage("Kill", step=step, signal=int(signal.SIGKILL))])
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        args = ["fit", f"--ckpt_path={folder / 'checkpoints/last.ckpt'}", *data_args(rooms, broken)]
    assert run(args, broken) == folder
    assert_same_end(folder, unbroken)
    assert logged(folder, "val/map@0.5") == logged(unbroken, "val/map@0.5")


def test_sigterm_saves_a_checkpoint_that_resumes_anywhere(rooms, tmp_path):
    args = [*fit_args("bica", rooms, tmp_path, EPOCHS), "--schedule.validate_every=1"]
    unbroken = run(args, tmp_path)
    stopped = launch([*args, "--data.workers=1", *sabotage("Kill", step=13, signal=int(signal.SIGTERM))])
    assert stopped.returncode == 128 + signal.SIGTERM, stopped.stderr
    moved = shutil.copy(tmp_path / "runs/run-002/checkpoints/last.ckpt", tmp_path / "moved.ckpt")
    assert torch.load(moved, weights_only=True)["global_step"] == 14
    resumed = run([*args, f"--ckpt_path={moved}"], tmp_path)
    assert resumed.name == "run-003"
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    torch.testing.assert_close(weights(resumed, "best-mle"), weights(unbroken, "best-mle"), rtol=0, atol=0)
    assert results(resumed)["phases"]["detect"]["checkpoint"]["file"] is None
    assert (resumed / "results.evidence.csv").read_bytes() == (unbroken / "results.evidence.csv").read_bytes()


@pytest.mark.parametrize("way", ["SIGINT", "SIGUSR1", "SIGHUP", "a worker is killed"])
def test_every_ordinary_way_of_stopping_saves_and_says_how_to_go_on(
    rooms, tmp_path, way, capsys, caplog, request
):
    args = [*fit_args("bica", rooms, tmp_path, (3, 0, 0)), "--data.workers=1"]
    earlier = set(multiprocessing.active_children())
    hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, hangup))
    unbroken, number = run(args, tmp_path), getattr(signal, way, None)
    stop = sabotage("Kill", step=1, signal=int(number)) if number else sabotage("KillWorker")
    with pytest.raises(SystemExit) as stopped:
        run([*args, *stop], tmp_path)
    assert stopped.value.code == (128 + number if number else 2)
    assert set(multiprocessing.active_children()) <= earlier
    advice = (caplog.text + capsys.readouterr().err).partition("Continue with: densecap3d ")[2].split()[:3]
    folder = run([*advice, "--trainer.accelerator=cpu"], tmp_path)
    assert folder.name == "run-002"
    assert_same_end(folder, unbroken)


@pytest.mark.parametrize(
    "limit", ["max_steps=6", "max_steps=8", "max_epochs=3", "max_time={microseconds: 1}"]
)
def test_a_run_that_met_a_limit_resumes_where_it_stood(rooms, tmp_path, limit):
    args = fit_args("bica", rooms, tmp_path, (2, 2, 0))
    unbroken, folder = run(args, tmp_path), run([*args, f"--trainer.{limit}"], tmp_path)
    resume = [*args, f"--ckpt_path={folder / 'checkpoints/last.ckpt'}"]
    if "max_time" in limit:  # which allows one more step each time
        assert len(logged(run([*resume, f"--trainer.{limit}"], tmp_path), "detect/loss")) == 2
    torch.testing.assert_close(weights(run(resume, tmp_path)), weights(unbroken), rtol=0, atol=0)

    # Once more, with nothing left to do; and its saved config starts a run of its own.
    finished = results(folder)
    (folder / "results.json").unlink()
    assert results(run(resume, tmp_path)) == finished
    assert (
        run(["fit", "--config", folder / "config.yaml", "--trainer.max_steps=1"], tmp_path).name == "run-003"
    )


def test_a_phase_that_is_shortened_within_an_epoch_finishes_that_epoch(rooms, tmp_path):
    folder = run([*fit_args("bica", rooms, tmp_path, (3, 1, 0)), "--trainer.max_steps=6"], tmp_path)
    run(
        [*fit_args("bica", rooms, tmp_path, (1, 1, 0)), f"--ckpt_path={folder / 'checkpoints/last.ckpt'}"],
        tmp_path,
    )
    assert [phase["checkpoint"]["step"] for phase in results(folder)["phases"].values()] == [8, 12]


def test_accumulated_batches_log_their_own_loss(rooms, tmp_path):
    args = [*fit_args("bica", rooms, tmp_path, (1, 0, 0)), "--trainer.log_every_n_steps=1"]
    plain, halves = run(args, tmp_path), run([*args, "--trainer.accumulate_grad_batches=2"], tmp_path)
    assert logged(halves, "detect/loss")[0] == logged(plain, "detect/loss")[0]
    assert len(logged(halves, "detect/gradient_norm")) == 2


@pytest.mark.parametrize("model", ["bica", "spacap3d"])
def test_two_processes_run_all_phases_though_one_has_nothing_to_learn(rooms, tmp_path, model):
    pair = ["--trainer.devices=2", "--trainer.strategy=ddp", *sabotage("EmptySecondRank")]
    done = launch([*fit_args(model, rooms, tmp_path, EPOCHS), *pair])
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert list(results(folder)["phases"]) == ["detect", "mle", "scst"]
    assert done.stderr.count("ranks agree") == 2
    if model == "bica":
        other = tmp_path / "other"
        args = [*fit_args(model, rooms, other, EPOCHS), *pair]
        stopped = launch([*args, *sabotage("Kill", step=6, signal=int(signal.SIGTERM), rank=1)])
        assert stopped.returncode == 128 + signal.SIGTERM, stopped.stderr
        done = launch([*args, f"--ckpt_path={other / 'runs/run-001/checkpoints/last.ckpt'}"])
        assert done.returncode == 0, done.stderr
        assert_same_end(other / "runs/run-001", folder)
