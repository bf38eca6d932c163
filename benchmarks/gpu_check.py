"""All that there is to learn from a GPU in eight minutes: `make gpu-check`.

Each job is a process of its own, with a time limit, so none can take the others' chance. What is not timed
comes first, side by side: the tests, two short trainings, and compiling. Then each timed job runs alone.

The jobs are forked, so set PYTORCH_NVML_BASED_CUDA_CHECK=1, as `make` does: it keeps any import from starting
CUDA in this process.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from benchmarks import gpu_jobs
from benchmarks.jobs import Setting

STEPS = {
    "bica": {"detect": 163_080, "mle": 51_120, "scst": 50_580},
    "spacap3d": {"detect": 27_180, "mle": 16_543},
}
"""Of each phase of the shipped configs, on ScanRefer."""
TIMED = [("bica", "eager"), ("bica", "compiled"), ("bica", "replayed"), ("spacap3d", "eager")]
"""Models and modes, the most wanted first."""
PRECISIONS = ("32-true", "auto")
TESTS = [path for path in Path("tests").rglob("test_*.py") if "mark.gpu" in path.read_text()]
UNTIMED_SHARE = 0.4
"""Of the time, what the jobs that run side by side may take."""
TIMED_JOB_SECONDS = 45


class Jobs:
    """Forked processes, each with a log and a file of figures, which are ended at a common deadline."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder = folder
        self.deadline = time.monotonic() + seconds
        self.running: dict[str, Any] = {}
        self.results: dict[str, dict[str, Any]] = {}

    def start(self, name: str, job: Callable[..., gpu_jobs.Figures], *args: Any) -> None:
        """Start a job beside those that are running."""
        (self.folder / f"{name}.json").write_text("{}")
        self.running[name] = multiprocessing.get_context("fork").Process(
            target=self._run, args=(name, job, args)
        )
        self.running[name].start()

    def finish(self, seconds: float) -> None:
        """Give the running jobs this long, end them, and print what each has found."""
        end = min(time.monotonic() + seconds, self.deadline)
        for name, process in self.running.items():
            process.join(max(end - time.monotonic(), 0))
            outcome = {None: "out of time", 0: "ok"}.get(process.exitcode, "failed")
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its loaders and compilers too
            process.kill()
            self.report(name, json.loads((self.folder / f"{name}.json").read_text()), outcome)
        self.running = {}

    def report(self, name: str, figures: dict[str, float], outcome: str = "ok") -> None:
        """Print a result, and write all so far."""
        self.results[name] = figures | {"outcome": outcome}
        (self.folder / "results.json").write_text(json.dumps(self.results, indent=2))
        line = "".join(f"{value:9.1f} {key}" for key, value in figures.items())
        remark = "" if outcome == "ok" else f"  {outcome}: see {name}.log"
        print(f"{name:36}{line + remark or 'ok':>9}", flush=True)

    def _run(self, name: str, job: Callable[..., gpu_jobs.Figures], args: tuple[Any, ...]) -> None:
        os.setsid()
        log = (self.folder / f"{name}.log").open("w")
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
        (self.folder / f"{name}.json").write_text(json.dumps(dict(job(*args))))


def time_schedule(jobs: Jobs, setting: Setting, model: str, mode: str) -> None:
    """Time each phase alone, and from those the steps of the whole schedule."""
    hours = []
    for phase, steps in STEPS[model].items():
        name = f"step {model} {phase} {mode}"
        jobs.start(name, gpu_jobs.time_phase, setting, model, phase, mode)
        jobs.finish(TIMED_JOB_SECONDS)
        if "ms" in jobs.results[name]:
            hours.append(jobs.results[name]["ms"] * steps / 3.6e6)
    if len(hours) == len(STEPS[model]):
        jobs.report(f"schedule {model} {mode}", {"hours of steps": sum(hours)})


def check(args: argparse.Namespace, setting: Setting) -> dict[str, dict[str, Any]]:
    """Run every job, and return each one's figures and outcome."""
    jobs = Jobs(args.out, 60 * args.minutes)
    jobs.start("prepare", gpu_jobs.prepare, setting, args.scans is None)
    jobs.finish(60 * args.minutes)

    for path in TESTS:
        jobs.start(path.stem, gpu_jobs.tests, path)
    for precision in PRECISIONS:
        jobs.start(f"learn {precision}", gpu_jobs.learn, setting, precision)
    for phase in STEPS["bica"]:
        jobs.start(f"compile bica {phase}", gpu_jobs.compile_phase, setting, "bica", phase)
    jobs.finish(UNTIMED_SHARE * 60 * args.minutes)

    jobs.start("train bica", gpu_jobs.train, setting)
    jobs.finish(2 * TIMED_JOB_SECONDS)
    for model, mode in TIMED:
        time_schedule(jobs, setting, model, mode)
    return jobs.results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("bench/gpu-check"), help="for results, logs and profiles"
    )
    parser.add_argument("--minutes", type=float, default=7.5, help="when the last job is ended")
    parser.add_argument("--scans", type=Path, help="real scans, in place of generated rooms")
    parser.add_argument("--annotations", type=Path, help="their captions")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries this program"
    )
    parser.add_argument("--size", choices=("paper", "small"), default="paper")
    args = parser.parse_args()
    if (args.scans is None) != (args.annotations is None):
        parser.error("--scans and --annotations go together")
    if args.device == "cuda" and not torch.cuda.device_count():  # which, unlike is_available, allows a fork
        parser.error("gpu-check needs a CUDA device")
    args.out.mkdir(parents=True, exist_ok=True)
    scans = args.scans or args.out / "rooms/scannet"
    annotations = args.annotations or args.out / "rooms/scanrefer"
    results = check(args, Setting(args.size, args.out, scans, annotations, {}, args.device, 3, True))
    print(f"Results, logs and a profile of each step are in {args.out}")
    sys.exit(any(result["outcome"] != "ok" for result in results.values()))


if __name__ == "__main__":
    main()
