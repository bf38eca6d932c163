"""The benchmark's groups of jobs. Each runs in a process of its own, and yields names with median seconds."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from benchmarks import point_ops
from lightning.pytorch import Callback

import densecap3d
from densecap3d.cli.configs import expand
from densecap3d.cli.main import COMMANDS
from densecap3d.cli.trainer import CLI
from densecap3d.data.sampling import Epoch
from densecap3d.formats.annotations import references
from densecap3d.training.preparation import initial_weights, open_training_data

PHASES = ("detect", "mle", "scst")
UNTRAINED_OBJECTS = 50  # how many proposals are captioned where untrained weights would keep none, or all
Timings = Iterator[tuple[str, float]]


@dataclass(frozen=True)
class Setting:
    """What every job is told."""

    size: str
    folder: Path
    scans: Path
    annotations: Path
    weights: dict[str, str]
    device: str
    repeats: int
    profile: bool

    def cli(self, model: str, *extra: str) -> CLI:
        """A model, its data and its trainer, as the command line builds them."""
        small, demo = self.size == "small", "spacap3d-demo" if model == "spacap3d" else "bica-demo"
        args = [f"--config={name}" for name in [model, *[demo] * small]]
        args += ["--model.points=400000"] * (self.size == "large")
        args += [f"--model.init_from={self.weights[model]}"] if model in self.weights else []
        args += [f"--data.scans={self.scans}", f"--data.annotations={self.annotations}"]
        args += [
            f"--data.cache={self.folder / 'cache'}",
            f"--trainer.default_root_dir={self.folder / 'runs'}",
        ]
        args += [f"--trainer.accelerator={self.device}", "--evaluation.meteor=false"]
        args += ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]
        return CLI("fit", expand([*args, *extra]))

    def time(self, job: Callable[[], object], seconds: float = 1.0) -> float:
        """The median after a warm-up, of `repeats` calls or as many more as fit in `seconds`."""
        job()
        times: list[float] = []
        while len(times) < self.repeats or sum(times) < seconds:
            start = now()
            job()
            times.append(now() - start)
        return median(times)


def now() -> float:
    """The clock, once the GPU has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def command(*args: object) -> None:
    subprocess.run([sys.executable, "-m", "densecap3d", *map(str, args)], check=True, capture_output=True)


def startup(setting: Setting) -> Timings:
    importing = partial(subprocess.run, [sys.executable, "-c", "import torch"], check=True)
    yield "python -c 'import torch'", setting.time(importing, 0)
    for args in ([], *([name] for name in COMMANDS)):
        yield (
            " ".join([*args, "--help"]),
            replace(setting, repeats=1).time(partial(command, *args, "--help"), 0),
        )


def data(setting: Setting) -> Timings:
    def prepare(cache: Path, fresh: bool, *extra: str) -> float:
        if fresh:
            shutil.rmtree(cache, ignore_errors=True)
        cli, start = setting.cli("bica", f"--data.cache={cache}", *extra), now()
        open_training_data(cli.model, cli.datamodule, [False, True])
        return now() - start

    cache = setting.folder / "fresh cache"
    prepare(cache, True, "--data.workers=0")
    scans = len(list(cache.rglob("*.h5")))
    yield "prepare, a scan on one core", prepare(cache, True, "--data.workers=0") / scans
    yield f"prepare, {scans} scans", prepare(cache, True)
    yield f"open a finished cache of {scans} scans", prepare(cache, False)

    cli = setting.cli("bica", "--data.workers=0")
    open_training_data(cli.model, cli.datamodule, [False, True])
    for label, grouping in (("without", None), ("with", cli.model.predictor.inputs.grouping)):
        cli.datamodule.open(
            replace(cli.model.predictor.inputs, grouping=grouping), ["train"], undescribed=False, seed=0
        )
        cli.datamodule.epoch = Epoch(
            0, 1, cli.config_init["schedule"].phases["mle"].augmentation, "per_object"
        )
        loader = cli.datamodule.train_dataloader()
        seconds = setting.time(lambda loader=loader: sum(1 for _ in loader))
        yield f"a sample, {label} its first grouping", seconds / len(loader)


class StepClock(Callback):
    """The time from one full step's end to the next, data loading included, and the captions in each."""

    def __init__(self, setting: Setting, name: str) -> None:
        self.setting, self.name = setting, name
        self.warmup = 10 if setting.device == "cuda" else 1
        self.steps = self.warmup + setting.repeats * (
            10 if setting.device == "cuda" or setting.size == "small" else 1
        )
        self.times: list[float] = []
        self.captions: list[int] = []
        self.profiler = torch.profiler.profile()

    def on_train_epoch_start(self, *_: Any) -> None:
        self.start = now()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if len(batch.scene_ids) == trainer.datamodule.epoch.batch_size or trainer.num_training_batches == 1:
            self.times.append(now() - self.start)
            self.captions.append(len(batch.caption_keys))
            if self.setting.profile and len(self.times) == self.steps:  # one more step, which is not timed
                self.profiler.start()
            trainer.should_stop = len(self.times) == self.steps + self.setting.profile
        self.start = now()

    def on_train_end(self, *_: Any) -> None:
        if self.setting.profile:
            self.profiler.stop()
            table = self.profiler.key_averages().table(f"self_{self.setting.device}_time_total", row_limit=30)
            (self.setting.folder / f"profile {self.name}.txt").write_text(table)


def pretend_trained(cli: CLI) -> None:
    open_training_data(cli.model, cli.datamodule, [True])
    cli.model.build(cli.datamodule.vocabulary)
    cli.model.has_weights = cli.model.can_caption = True


def step(setting: Setting, model: str, phase: str, *extra: str) -> Timings:
    epochs = [f"--schedule.{name}.epochs={10**6 * (name == phase)}" for name in PHASES]
    cli = setting.cli(model, *epochs, "--trainer.limit_val_batches=0", *extra)
    if phase == "scst" and model not in setting.weights:  # untrained captions, which run to the length limit
        pretend_trained(cli)
    cli.trainer.callbacks.append(clock := StepClock(setting, " ".join([model, phase, *extra])))
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    scenes, captions = cli.config[f"schedule.{phase}.batch_size"], median(clock.captions)
    yield f"{scenes} scenes, {captions:.0f} captions", median(clock.times[clock.warmup : clock.steps])


def inference(setting: Setting, model: str) -> Timings:
    cli = setting.cli(model)
    module, trained = cli.model, model in setting.weights
    initial_weights(module)
    open_training_data(module, cli.datamodule, [True])
    if not trained:
        pretend_trained(cli)
    scenes = cli.datamodule.scene_ids("val", described=True)
    validate = partial(cli.trainer.validate, module, datamodule=cli.datamodule, verbose=False)
    yield f"validate, a scan of {len(scenes)}", setting.time(validate) / len(scenes)

    cli.trainer.save_checkpoint(checkpoint := setting.folder / f"{model}.ckpt", weights_only=True)
    loaded, path = densecap3d.load(checkpoint, setting.device), first_mesh(setting)
    points = loaded.prepare(path.parent).points

    def untrained() -> None:
        with loaded.running():
            loaded.module.caption(loaded.module.propose(points)[0], [range(count)])

    kept = loaded.describe_points(points)[0].kept
    count = int(kept.sum()) if trained else min(UNTRAINED_OBJECTS, len(kept))
    job = partial(loaded.describe_points, points) if trained else untrained
    yield f"points to {count} captioned boxes", setting.time(job)
    yield "describe a mesh file, Python", setting.time(partial(loaded.describe, path))
    whole = partial(command, "describe", path, "--ckpt", checkpoint, "--device", setting.device)
    yield "describe a mesh file, command", replace(setting, repeats=1).time(whole, 0)


def first_mesh(setting: Setting) -> Path:
    return min(setting.scans.rglob("*_vh_clean_2.ply"))


def points(setting: Setting) -> Timings:
    xyz = densecap3d.read_scan(first_mesh(setting).parent).xyz
    for name, job in point_ops.cases(setting.size, xyz).items():
        yield name, setting.time(job, 0.5)


def scores(setting: Setting) -> Timings:
    """Each object's first caption is the candidate for the next object."""
    from benchmarks import scoring  # which needs pycocoevalcap

    objects = references(densecap3d.read_annotations(setting.annotations))
    texts = [[f"sos {' '.join(tokens)} eos" for tokens in captions] for captions in objects.values()]
    count = {"small": 200, "paper": 2068, "large": 20_680}[setting.size]
    corpus = {f"scene{row}|0|object": texts[row % len(texts)] for row in range(count)}
    candidates = {key: texts[(row + 1) % len(texts)][0] for row, key in enumerate(corpus)}
    for name, job in scoring.cases(candidates, corpus).items():
        yield f"{count} objects, {name}", setting.time(job)
    files = {"corpus.json": corpus, "pred_val.json": {key: [text] for key, text in candidates.items()}}
    for name, content in files.items():
        (setting.folder / name).write_text(json.dumps(content))
    args = setting.folder / "pred_val.json", "--annotations", setting.folder / "corpus.json", "--no-meteor"
    yield f"{count} objects, command", replace(setting, repeats=1).time(partial(command, "score", *args), 0)


def groups(device: str) -> dict[str, Callable[[Setting], Timings]]:
    """Every group by name."""
    found: dict[str, Callable[[Setting], Timings]] = {
        job.__name__: job for job in (startup, data, points, scores)
    }
    for model in ("vote2cap", "bica", "spacap3d"):
        found[f"inference {model}"] = partial(inference, model=model)
        variants = {phase: (phase,) for phase in PHASES}
        if model == "spacap3d":
            variants |= {f"mle, captions={n}": ("mle", f"--schedule.mle.captions={n}") for n in (1, "all")}
        else:
            variants["mle, bf16"] = "mle", "--trainer.precision=bf16-mixed"
        if device == "cuda":  # the baseline: the same model without mixed precision
            variants |= {f"{phase}, float32": (phase, "--trainer.precision=32-true") for phase in PHASES}
            variants |= {f"{phase}, compiled": (phase, "--config=compile") for phase in PHASES}
        for name, args in variants.items():
            found[f"step {model} {name}"] = lambda setting, args=(model, *args): step(setting, *args)
    return found
