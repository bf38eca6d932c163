"""A checkpoint and a scan for the notebooks, for when their settings name none."""

import os
from pathlib import Path

from densecap3d.checkpoints.format import Checkpoint
from densecap3d.cli.main import main
from densecap3d.data.rooms.write import write_rooms

DEMO = Path(os.environ.get("DENSECAP3D_DEMO") or Path(__file__).resolve().parents[1] / "demo")
OWN = DEMO / "notebooks"
ROOMS = int(os.environ.get("DENSECAP3D_ROOMS") or 200)
MODULES = {"bica": "BiCAModule", "spacap3d": "SpaCap3DModule"}


def checkpoint(model: str) -> Path:
    """The newest captioner of this kind from `make demo`, or else one that is trained briefly, once."""
    path = _newest(DEMO / "runs", model) or _newest(OWN / "runs", model) or _train(model)
    print(f"Using {path}")
    return path


def room() -> Path:
    """A generated room that no demo model was trained on."""
    if not (scan := OWN / "unseen/scannet/scans/scene0001_00").exists():
        write_rooms(OWN / "unseen", 2, seed=2024)
    return scan


def _newest(runs: Path, model: str) -> Path | None:
    for path in sorted(runs.glob("*/checkpoints/best-*.ckpt"), key=os.path.getmtime, reverse=True):
        info = Checkpoint.read(path).info
        if info.model == MODULES[model] and info.captions:
            return path
    return None


def _train(model: str) -> Path:
    print(f"Training a small {model} on {ROOMS} generated rooms. `make demo` trains a better one.")
    if not (OWN / "rooms/scannet").exists():
        write_rooms(OWN / "rooms", ROOMS)
    settings = {
        "data.scans": OWN / "rooms/scannet",
        "data.annotations": OWN / "rooms/scanrefer",
        "data.cache": OWN / "cache",
        "trainer.default_root_dir": OWN / "runs",
        "trainer.devices": 1,
        "schedule.detect.epochs": 4,
        "schedule.mle.epochs": 4,
        "schedule.scst.epochs": 0,
        "evaluation.meteor": "false",
        "evaluation.blind_control": "false",
    }
    main(["fit", f"--config={model}-demo", *(f"--{name}={value}" for name, value in settings.items())])
    path = _newest(OWN / "runs", model)
    assert path, "the run saved no checkpoint"
    return path
