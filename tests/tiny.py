"""Models small enough to train in a test, and ways to run them."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from densecap3d.checkpoints.settings import arguments
from densecap3d.cli.main import main
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.data.sampling import Epoch
from densecap3d.data.transforms import Augmentation
from densecap3d.training import BiCAModule, BoxCaptionerModule, SpaCap3DModule, Vote2CapPPModule
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.preparation import open_training_data
from densecap3d.training.trainer import make_trainer


def grouping(centers, radius):
    return {"centers": centers, "radius": radius, "neighbors": 8}


NETWORKS = {
    "bica": {
        "detector": {
            "width": 16,
            "heads": 2,
            "tokens": grouping(96, 0.5),
            "token_widths": [8],
            "interim": grouping(48, 0.8),
            "encoder_radii": [0.8, 1.6],
            "encoder_hidden": 16,
            "queries": grouping(16, 0.5),
            "decoder_layers": 2,
            "decoder_hidden": 16,
        },
        "context_queries": grouping(24, 1.2),
        "context_layers": 1,
        "caption_hidden": 32,
        "caption_length": 16,
        "local_tokens": 8,
    },
    "spacap3d": {
        "detector": {
            "width": 16,
            "level1": grouping(96, 0.5),
            "level2": grouping(64, 0.8),
            "level3": grouping(24, 1.2),
            "level4": grouping(12, 1.6),
            "proposals": grouping(48, 0.5),
        },
        "heads": 2,
        "hidden": 32,
        "decoder_layers": 1,
        "caption_length": 16,
    },
}
NETWORKS["bica-fast"] = NETWORKS["bica"] | {  # wide enough for Muon
    "detector": NETWORKS["bica"]["detector"]
    | {"width": 24, "sizes": "log", "foreground": 0.7, "fit_points": 8},
    "local_details": True,
    "local_objects": 4,
    "local_boxes": 4,
}
NETWORKS["vote2cap-pp"] = {key: value for key, value in NETWORKS["bica"].items() if "context" not in key}
NETWORKS["vote2cap-pp"]["detector"] = NETWORKS["bica"]["detector"] | {
    "sample": "tokens",
    "bounded_votes": True,
    "refinements": 1,
}
NETWORKS["boxes"] = {"detector": {"width": 24}, "heads": 2, "caption_hidden": 32, "caption_length": 16}
MODULES = {
    "boxes": BoxCaptionerModule,
    "vote2cap-pp": Vote2CapPPModule,
    "bica": BiCAModule,
    "bica-fast": BiCAModule,
    "spacap3d": SpaCap3DModule,
}
POINTS = 512


def tiny_arguments(model, **network):
    loss = {"loss": {"overlap": 0.1}} if model == "bica-fast" else {}
    return arguments(MODULES[model], {"network": NETWORKS[model] | network, "points": POINTS} | loss)


def tiny_module(model, **network):
    return MODULES[model](**tiny_arguments(model, **network))


def room_data(rooms, cache, **options):
    return ScanDataModule(rooms / "scannet", rooms / "scanrefer", cache, **options)


def built_with_batch(module, rooms, cache, augmentation=Augmentation()):
    """The module with a new network, and a batch of two rooms with captions."""
    data = room_data(rooms, cache)
    open_training_data(module, data, [True])
    data.epoch = Epoch(0, 2, augmentation, "per_object")
    torch.manual_seed(0)
    return module.build(data.vocabulary), next(iter(data.train_dataloader()))


def fit(module, rooms, folder, schedule, *callbacks, evaluation=None, **options):
    options = {"accelerator": "cpu", "enable_progress_bar": False, "default_root_dir": folder} | options
    trainer = make_trainer(
        schedule, evaluation or Evaluation(meteor=False), callbacks=list(callbacks), **options
    )
    trainer.fit(module, datamodule=room_data(rooms, folder / "cache"))
    return max(folder.glob("run-*"), default=None)


def data_args(rooms, folder):
    return [
        *(f"--data.scans={rooms / 'scannet'}", f"--data.annotations={rooms / 'scanrefer'}"),
        *(f"--data.cache={folder / 'cache'}", f"--trainer.default_root_dir={folder / 'runs'}"),
        *("--evaluation.meteor=false", "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
    ]


def epoch_args(*epochs):
    return [
        f"--schedule.{name}.epochs={count}"
        for name, count in zip(("detect", "mle", "scst"), epochs, strict=True)
    ]


def fit_args(model, rooms, folder, epochs=(1, 1, 1), config=None):
    """Arguments of a run with four steps an epoch."""
    fewer = {"local_objects": 4} if "fast" in str(config) or "bica-demo" in str(config) else {}
    shrink = json.dumps({"network": NETWORKS[model] | fewer, "points": POINTS})
    sizes = [f"--schedule.{name}.batch_size=3" for name in ("detect", "mle", "scst")]
    return [
        "fit",
        "--config",
        config or {"boxes": "small/plans-boxes"}.get(model, model),
        f"--model.init_args={shrink}",
        *data_args(rooms, folder),
        *sizes,
        *epoch_args(*epochs),
    ]


def run(args, folder):
    """Run a command, and return the newest run folder."""
    main([str(arg) for arg in args])
    return max((folder / "runs").glob("run-*"))


def launch(args):
    """Run a command in a process of its own."""
    command = [sys.executable, "-m", "densecap3d", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[1])


def refused(args, capsys):
    """Run a command that must end as a user's mistake does, and return its message."""
    with pytest.raises(SystemExit) as stop:
        main([str(arg) for arg in args])
    message = capsys.readouterr().err
    assert stop.value.code == 2, message
    assert "Traceback" not in message
    assert "usage:" not in message
    return message


def results(run_folder):
    return json.loads((run_folder / "results.json").read_text())


def logged(run_folder, name):
    with (run_folder / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def weights(run_folder, name="last"):
    return torch.load(run_folder / "checkpoints" / f"{name}.ckpt", weights_only=True)["state_dict"]
