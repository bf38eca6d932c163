"""All that there is to learn from a GPU in eight minutes: `make gpu-check`.

Each job is a process of its own, with a time limit, so none can take the others' chance. The compiler works
on the CPU, so the compiled jobs start first and compile side by side, then wait for their turn on the GPU.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import torch
from benchmarks.jobs import PHASES, Setting, StepClock, pretend_trained
from filelock import FileLock

from densecap3d.data.rooms.write import write_rooms

STEPS = {"bica": (163_080, 51_120, 50_580), "spacap3d": (27_180, 16_543, 0)}
"""Of each phase of the shipped configs, on ScanRefer."""
LEARNING = ("32-true", "auto")
TESTS = [str(path) for path in Path("tests").rglob("test_*.py") if "mark.gpu" in path.read_text()]


class TurnTaking(StepClock):
    """Warms up whenever it likes, and has the GPU to itself while it is timed."""

    def __init__(self, setting: Setting, name: str) -> None:
        super().__init__(setting, name)
        self.turn = FileLock(setting.folder / "turn")

    def on_train_batch_end(self, *args: Any) -> None:
        super().on_train_batch_end(*args)
        if len(self.times) == self.warmup and not self.turn.is_locked:
            self.turn.acquire()
            self.on_train_epoch_start()


def time_step(setting: Setting, model: str, phase: str, mode: str) -> dict[str, float]:
    """A phase's median step, data loading included, and its peak memory."""
    epochs = [f"--schedule.{name}.epochs={10**6 * (name == phase)}" for name in PHASES]
    workers = f"--data.workers={min((os.cpu_count() or 2) // 2, 8)}"
    cli = setting.cli(
        model, *epochs, workers, "--trainer.limit_val_batches=0", *["--config=compile"] * (mode == "compiled")
    )
    if phase == "scst":
        pretend_trained(cli)
    cli.trainer.callbacks.append(clock := TurnTaking(setting, f"{model} {phase} {mode}"))
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    peak = torch.cuda.max_memory_allocated() / 2**30 if setting.device == "cuda" else 0.0
    return {"ms": 1000 * median(clock.times[clock.warmup : clock.steps]), "gpu_peak_gib": peak}


def learn(setting: Setting, precision: str) -> dict[str, float]:
    """The scores of the demo's model after a short training on generated rooms."""
    rooms = setting.folder / "small rooms"
    flags = [
        f"--data.scans={rooms / 'scannet'}",
        f"--data.annotations={rooms / 'scanrefer'}",
        "--data.workers=1",
    ]
    flags += ["--schedule.mle.epochs=2", "--schedule.scst.epochs=0", "--evaluation.examples=0"]
    cli = setting.cli("bica-demo", *flags, *[f"--trainer.precision={precision}"] * (precision != "auto"))
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    return {name: cli.trainer.evaluation.results[name] for name in ("map@0.5", "cider@0.5")}


class Jobs:
    """Processes that each write one result, and are ended at a common deadline."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.deadline = args, time.monotonic() + 60 * args.minutes
        self.started: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *command: str) -> str:
        """Without a command, this program runs the job of that name."""
        (self.args.out / f"{name}.json").unlink(missing_ok=True)
        own = "-m", "benchmarks.gpu_check", *sys.argv[1:], "--job", name
        with (self.args.out / f"{name}.log").open("w") as log:
            self.started[name] = subprocess.Popen([sys.executable, *(command or own)], stdout=log, stderr=log)
        return name

    def wait(self, name: str, seconds: float = 3600) -> dict[str, Any]:
        """The job's result, printed too."""
        process = self.started[name]
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(min(self.deadline - time.monotonic(), seconds), 0))
        outcome = "out of time" if process.poll() is None else "failed" if process.returncode else "ok"
        process.kill()
        path = self.args.out / f"{name}.json"
        result, outcome = (json.loads(path.read_text()), "ok") if path.exists() else ({}, outcome)
        figures = "".join(f"{value:10.1f} {key}" for key, value in result.items())
        print(f"{name:34}{figures or outcome + f': see {name}.log' * (outcome != 'ok')}", flush=True)
        return result | {"outcome": outcome}


def check(args: argparse.Namespace, setting: Setting) -> dict[str, dict[str, Any]]:
    jobs, small = Jobs(args), args.size == "small"
    write_rooms(args.out / "rooms", 16 if small else 96, points=4000 if small else 50_000)
    write_rooms(args.out / "small rooms", 16 if small else 500)
    steps = [
        f"step {model} {phase}"
        for model in STEPS
        for phase, count in zip(PHASES, STEPS[model], strict=True)
        if count
    ]
    results = {}
    with FileLock(args.out / "turn"):  # nothing is timed while these run
        compiled = [jobs.start(f"{step} compiled") for step in steps if "bica" in step]
        others = [jobs.start(f"learn {precision}") for precision in LEARNING]
        others.append(jobs.start("tests", "-m", "pytest", "-q", "-m", "gpu", *TESTS))
        results |= {name: jobs.wait(name, 150) for name in others}
    for step in steps:
        results[f"{step} eager"] = jobs.wait(jobs.start(f"{step} eager"), 90)
    results |= {name: jobs.wait(name) for name in compiled}
    for model, mode in (("bica", "eager"), ("bica", "compiled"), ("spacap3d", "eager")):
        times = [
            count and results[f"step {model} {p} {mode}"].get("ms")
            for p, count in zip(PHASES, STEPS[model], strict=True)
        ]
        if None not in times:
            hours = sum(ms * count for ms, count in zip(times, STEPS[model], strict=True)) / 3.6e6
            results[f"schedule {model} {mode}"] = {"hours": hours, "outcome": "ok"}
            print(f"{f'schedule {model} {mode}':34}{hours:10.1f} hours of steps")
    exact, mixed = (results[f"learn {precision}"] for precision in LEARNING)
    if "map@0.5" in exact and "map@0.5" in mixed:
        shares = ", ".join(
            f"{mixed[name] / (exact[name] or 1):.0%} of its {name}" for name in ("map@0.5", "cider@0.5")
        )
        print(f"Against float32, the device's precision reaches {shares}.")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("bench/gpu-check"), help="for results, logs and profiles"
    )
    parser.add_argument("--minutes", type=float, default=7.5, help="when the last job is ended")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries this program"
    )
    parser.add_argument("--size", choices=("paper", "small"), default="paper")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("gpu-check needs a CUDA device")
    rooms = args.out / "rooms"
    setting = Setting(args.size, args.out, rooms / "scannet", rooms / "scanrefer", {}, args.device, 3, True)
    args.out.mkdir(parents=True, exist_ok=True)
    if args.job:
        logging.disable(logging.INFO)
        kind, *words = args.job.split()
        result = time_step(setting, *words) if kind == "step" else learn(setting, *words)
        (args.out / f"{args.job}.json").write_text(json.dumps(result))
        return
    results = check(args, setting)
    (args.out / "results.json").write_text(json.dumps(results, indent=2))
    print(f"Results, logs and a profile of each step are in {args.out}")
    sys.exit(any(result["outcome"] != "ok" for result in results.values()))


if __name__ == "__main__":
    main()
