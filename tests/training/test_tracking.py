"""W&B, through its real client: offline, or against a server on loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import yaml
from tests.tiny import data_args, fit_args, logged, refused, results, run
from tests.training.wandb_server import Server

from densecap3d.cli.configs import SHIPPED, expand
from densecap3d.cli.trainer import CLI
from densecap3d.training import CaptioningModule, tracking

SWEEPS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(SHIPPED.glob("sweeps/*.yaml"))}
OVERLAY = ["--config", "wandb.yaml"]
NO_MEDIA = ["--wandb.captions=0", "--wandb.scenes=0"]  # the server takes no files


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every test has it, so that none can reach the real W&B."""
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            monkeypatch.delenv(name)
        for name, value in server.environment(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        yield server
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()
        server.shutdown()


def stop_at(step, number):
    return [
        "--trainer.callbacks+=tests.saboteurs.Kill",
        f"--trainer.callbacks.step={step}",
        f"--trainer.callbacks.signal={int(number)}",
    ]


def test_a_resumed_run_continues_its_run_and_no_other_does(rooms, tmp_path, server):
    args = [*fit_args("bica", rooms, tmp_path, (1, 2, 0)), "--schedule.validate_every=1", *OVERLAY, *NO_MEDIA]
    folder = run([*args, "--wandb.project=mine", "--trainer.max_epochs=2"], tmp_path)
    (first,) = server.history
    last, earlier = folder / "checkpoints/last.ckpt", tmp_path / "earlier.ckpt"
    shutil.copy(last, earlier)
    run([*args, f"--ckpt_path={last}"], tmp_path)
    assert (server.projects, server.exit_codes) == ({first: "mine"}, {first: 0})
    for name in ("detect/loss", "mle/caption", "val/map@0.5", "val/cider@0.5"):
        assert [value for _, value in server.logged(first, name)] == logged(folder, name) != []
    config = server.configs[first]
    assert (config["schedule.mle.epochs"], config["model.network.detector.width"]) == (2, 16)
    assert config["folder"] == str(folder)

    run([*args, f"--ckpt_path={earlier}"], tmp_path)  # as after a kill, which loses steps that were logged
    assert [step for step, _ in server.logged(first, "mle/loss")] == [8, 12, 12]

    sent = len(server.history[first])
    run(["fit", f"--ckpt_path={earlier}", *data_args(rooms, tmp_path)], tmp_path)
    assert list(server.history) == [first]
    run(["validate", f"--ckpt_path={last}", *data_args(rooms, tmp_path), *OVERLAY, *NO_MEDIA], tmp_path)
    run([*args, f"--model.init_from={last}", "--trainer.max_epochs=1"], tmp_path)
    assert list(server.projects.values()) == ["mine", "densecap3d", "densecap3d"]
    assert all(server.logged(name, "val/map@0.5") for name in server.projects)
    assert len(server.history[first]) == sent


def find_two_true_boxes(module, batch, index):
    found, scenes = module.predictor.propose(batch.points, batch.groups)
    for scene, center, size in zip(scenes, batch.center, batch.size, strict=True):
        scene.center[:2], scene.size[:2], scene.kept[:2] = center[:2], size[:2], True
    return found, scenes


def test_the_table_and_the_scenes_show_the_captions_as_text(rooms, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    text = '</script><b>"é" [red]'
    monkeypatch.setattr("densecap3d.text.vocabulary.Vocabulary.decode", lambda *_: text)
    monkeypatch.setattr(CaptioningModule, "validation_step", find_two_true_boxes)
    folder = run(
        [
            *fit_args("bica", rooms, tmp_path, (1, 1, 0)),
            *OVERLAY,
            "--wandb.scenes=100",
            "--wandb.captions=100",
        ],
        tmp_path,
    )
    report = results(folder)

    (path,) = folder.glob("wandb/offline-*/files/media/table/val/captions_*")
    table = json.loads(path.read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert len({(row["scene_id"], row["object_id"]) for row in rows}) == report["objects"]
    assert [row["caption"] for row in rows if row["iou"]] == [text] * report["matched@0.25"] != []
    assert all(row["reference"] for row in rows)

    scenes = [json.loads(path.read_text()) for path in folder.glob("wandb/offline-*/**/scene_*.pts.json")]
    assert len(scenes) == 2 * report["scenes"]  # after each phase
    assert sum(box["label"] == text for scene in scenes for box in scene["boxes"]) == report["matched@0.25"]
    for scene in scenes:
        xyz = np.array(scene["points"])[:, None, :3]
        true = np.array([box["corners"] for box in scene["boxes"] if tuple(box["color"]) == tracking.TRUE])
        inside = ((xyz >= true.min(1) - 1e-3) & (xyz <= true.max(1) + 1e-3)).all(-1)
        assert inside.any(0).all()


def test_no_scan_or_caption_is_uploaded_unasked(rooms, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(CaptioningModule, "validation_step", find_two_true_boxes)
    (first := tmp_path / "config.yaml").write_text(
        "# lightning.pytorch==2.6.6\nwandb: {captions: 100, scenes: 2}"
    )
    args = [
        *fit_args("bica", rooms, tmp_path, (1, 1, 0)),
        "--config",
        first,
        *OVERLAY,
        "--evaluation.examples=3",
    ]
    (logged_run,) = run(args, tmp_path).glob("wandb/offline-*")
    assert not list(logged_run.glob("files/media"))
    assert b"reference:" not in next(logged_run.glob("*.wandb")).read_bytes()


def test_the_real_agent_runs_two_trials_of_a_shipped_sweep(rooms, tmp_path, server):
    detector = run(fit_args("bica", rooms, tmp_path, (1, 0, 0)), tmp_path) / "checkpoints/best-detect.ckpt"
    shutil.move(detector, tmp_path / "detector.ckpt")
    sweep = SWEEPS["bica-captions"]
    shrink = [*fit_args("bica", rooms, tmp_path, (0, 1, 0))[3:], *NO_MEDIA]
    server.sweep = sweep | {"command": [*sweep["command"][:-1], *shrink, sweep["command"][-1]]}
    trials = {"first": corners(sweep)[0], "second": corners(sweep)[-1]}
    server.trials = list(trials.items())
    scripts = Path(sys.executable).parent
    agent = subprocess.run(
        [scripts / "wandb", "agent", "--count=2", "team/project/sweep"],
        env=os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (agent.returncode, server.exit_codes) == (0, {"first": 0, "second": 0}), agent.stderr
    assert len({server.configs[name]["folder"] for name in trials}) == 2
    for name, values in trials.items():
        folder, metric = Path(server.configs[name]["folder"]), sweep["metric"]["name"]
        assert server.logged(name, metric) == [(4, *logged(folder, metric))]
        assert_set(yaml.safe_load((folder / "config.yaml").read_text()), values)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_trial_that_is_stopped_early_has_not_failed(rooms, tmp_path, server, monkeypatch, number):
    """The agent gives up after a few trials that exit with an error."""
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    handlers = {kind: signal.getsignal(kind) for kind in (signal.SIGTERM, signal.SIGINT)}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        run([*fit_args("bica", rooms, tmp_path), *NO_MEDIA, *stop_at(1, number)], tmp_path)
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
    assert server.exit_codes == {"trial": tracking.KILLED}


def corners(sweep):
    """Trials that between them take every listed value, and both ends of every range."""
    choices = {
        name: item.get("values") or [item["min"], item["max"]] for name, item in sweep["parameters"].items()
    }
    count = max(map(len, choices.values()))
    return [{name: values[min(i, len(values) - 1)] for name, values in choices.items()} for i in range(count)]


def assert_set(config, values):
    config = config | {"model": config["model"]["init_args"]}
    assert {name: reduce(dict.get, name.split("."), config) for name in values} == values


def parsed(args, values):
    cli = CLI("fit", expand([*args, *(f"--{name}={value}" for name, value in values.items())]))
    assert_set(yaml.safe_load(cli.parser.dump(cli.config, skip_none=False)), values)
    return cli


@pytest.mark.parametrize("name", SWEEPS)
def test_every_sweep_parses_and_follows_a_score_of_its_phase(name):
    sweep = SWEEPS[name]
    assert [*sweep["command"][:3], sweep["command"][-1]] == ["${env}", "lightning", "fit", "${args}"]
    assert sweep["early_terminate"]["type"] == "hyperband"
    for parameter in sweep["parameters"].values():  # the Bayes search reads a falsy value as the first
        assert all(parameter.get("values", [])[1:])
    for values in corners(sweep):
        (phase,) = parsed(sweep["command"][3:-1], values).config_init["schedule"].active.values()
        assert sweep["metric"] == {"name": f"val/{phase.keep}", "goal": "maximize"}


def test_values_are_understood_as_python_prints_them():
    values = {
        "schedule.clip": None,
        "schedule.decoupled": False,
        "schedule.mle.lr": 1e-05,
        "schedule.mle.drops": [1e-05, 0.5],
        "schedule.mle.frozen": ["detector", "context"],
        "wandb.name": "None of these",
    }
    cli = parsed(["--config=bica", f"--schedule.detect={ {'final_lr': None, 'lr': 2e-05} }"], values)
    phase = cli.config_init["schedule"].phases["detect"]
    assert (phase.final_lr, phase.lr, phase.epochs) == (None, 2e-05, 1080)


def test_a_missing_package_or_key_is_one_message(rooms, tmp_path, monkeypatch, capsys):
    args = [*fit_args("bica", rooms, tmp_path), *OVERLAY]
    monkeypatch.delenv("WANDB_API_KEY")
    assert "W&B could not start" in refused(args, capsys)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)
        assert "pip install wandb" in refused(args, capsys)


WATCHED = """
import socket, sys

def watch(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname") or (
        event in ("socket.connect", "socket.sendto") and args[0].family != socket.AF_UNIX
    ):
        attempts.append(args)
        raise OSError("no network")

attempts = []
sys.addaudithook(watch)
from densecap3d.cli.main import main
main(sys.argv[1:])
assert not attempts, attempts
assert "wandb" not in sys.modules
"""


def test_unasked_nothing_connects_and_wandb_is_not_imported(rooms, tmp_path):
    command = [sys.executable, "-c", WATCHED, *fit_args("bica", rooms, tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "cider@0.5" in results(tmp_path / "runs/run-001")
