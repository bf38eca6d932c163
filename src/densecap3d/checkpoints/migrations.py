"""From each released checkpoint format to the next."""

import re
from pathlib import PurePath
from typing import Any

from torch import Tensor

KEY = "densecap3d"

_ARCHITECTURES = {
    "BiCAModule": ("densecap3d.models.bica.BiCAConfig", 5),
    "SpaCap3DModule": ("densecap3d.models.spacap3d.SpaCap3DConfig", 1),
}
"""The models of version 1, with their beam widths."""

_MODELS = ("BiCAModule", "SpaCap3DModule", "Vote2CapPPModule", "BoxCaptionerModule")
_SETTINGS = {
    *("network", "loss", "noise", "features", "points", "decoding", "samples"),
    *("backbone", "detector", "captioner", "detection_loss", "objectives"),
}
"""The models of version 2, and all the arguments that they take."""


def from_version_1(content: dict[str, Any]) -> None:
    """In place. Version 2 has the backbone as a part of its own, and says how to build the network."""
    info = content[KEY]
    info.update(format_version=2, custom=info["model"] not in _ARCHITECTURES)
    if not info["custom"]:
        path, info["beams"] = _ARCHITECTURES[info["model"]]
        info["architecture"] = {"class_path": path, "init_args": info["settings"]["network"]}
    scans = PurePath(info["run"].get("data", {}).get("scans") or "")
    info["generated"] = scans.match("demo/rooms/scannet") or scans.match("notebooks/rooms/scannet")
    content["state_dict"] = _with_backbone(content["state_dict"])
    if schedule := content.get("callbacks", {}).get("Schedule"):
        best = {f"network.{name}": value for name, value in schedule["best_weights"].items()}
        progress, phases = schedule["progress"], info["run"].get("schedule", {})
        phases.setdefault("optimizer", "adam")
        schedule["best_weights"] = _with_backbone(best)
        done = [name for name in progress["best"] if name != progress["phase"] and name in phases]
        progress["ended"] = {name: phases[name]["epochs"] for name in done}


def from_version_2(content: dict[str, Any]) -> None:
    """In place. Version 3 tells a user's class from ours. Its cut and provenance stay unknown."""
    info = content[KEY]
    info["format_version"] = 3
    ours = info["model"] in _MODELS and not info.get("custom") and set(info["settings"]) <= _SETTINGS
    info["defined_in"] = None if ours else ""


MIGRATIONS = (from_version_1, from_version_2)


def _with_backbone(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    rules = {}
    if {
        "network.detector.frequencies",
        "network.detector.encoder.interim.mlp.linears.0.weight",
    } <= weights.keys():
        rules = {
            r"tokenizer\.": r"backbone.tokenizer.",
            r"encoder\.": "backbone.",
            "frequencies": "fourier.frequencies",
        }
    elif {
        "network.detector.level4.mlp.linears.0.weight",
        "network.detector.head.output.bias",
    } <= weights.keys():
        rules = {r"((level|up)\d\.)": r"backbone.\1"}
    for old, new in rules.items():
        weights = {
            re.sub(rf"(?<=^network\.detector\.){old}", new, name): value for name, value in weights.items()
        }
    return weights
