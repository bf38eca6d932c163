"""Import the checkpoints of Vote2Cap-DETR, Vote2Cap-DETR++, SpaCap3D and Scan2Cap's VoteNet."""

import argparse
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from densecap3d.checkpoints.format import KEY, Checkpoint, ModelInfo, is_ours
from densecap3d.checkpoints.rebuild import rebuild
from densecap3d.checkpoints.renaming import SPACAP3D, VOTE2CAP, VOTE2CAP_PP, rename
from densecap3d.checkpoints.settings import class_path, to_plain
from densecap3d.formats.downloads import Published, fetch, published
from densecap3d.formats.tensors import load_tensors
from densecap3d.formats.vocabulary import read_vocabulary
from densecap3d.models.bica import BiCAConfig
from densecap3d.models.detr import DetrConfig
from densecap3d.models.network import Architecture
from densecap3d.models.spacap3d import PositionKind, SpaCap3DConfig
from densecap3d.models.vote2cap_pp import Vote2CapPPConfig
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features

Weights = dict[str, Tensor]

POINTS = 40_000
MASK_VOTENET_OUTPUTS = 93
VOTENET_CUT = 0.93
"""The published xyz VoteNet's F1 on 222 of ScanNet's training scans is level from 0.90 to 0.95."""
PUBLISHED_FEATURES = {
    features.channels: features
    for (color, multiview), normal in product([(False, False), (True, False), (False, True)], (True, False))
    if (features := Features(color, normal, multiview)) != Features(color=False)
}
"""The inputs of published files, by their number of channels. Seven are colour, and not normals."""


class Recognised(NamedTuple):
    """A published file's network, and its weights under our names."""

    name: str
    module: str
    architecture: Architecture
    features: Features
    weights: Weights
    beams: int
    tokens: str
    cut: float | None = None  # without one, the authors' own test of what is an object decides


def open_weights(path: Path) -> Checkpoint:
    """One of our checkpoints, a published detector's file, or any published weights by their name."""
    if named := published(path):
        return _by_name(str(path), named)
    content = _load(path)
    return Checkpoint.of(content, path) if is_ours(content) else _convert(content, path, None, "vote")


def import_weights(
    path: Path, vocabulary: Path | None = None, position: Literal["vote", "center"] = "vote"
) -> Checkpoint:
    """Recognise a published file and load it, strictly, into the network that it describes.

    Args:
        path: The file.
        vocabulary: The JSON file that a captioner was trained with.
        position: What SpaCap3D's position function reads if it takes three numbers; the file does not say.
    """
    content = _load(path)
    if is_ours(content):
        raise InputError(f"{path} is a densecap3d checkpoint already")
    return _convert(content, path, vocabulary, position)


def _by_name(name: str, named: Published) -> Checkpoint:
    """Fetch the authors' file once, and import it each time, so that no import outlives its source."""
    if named.gives not in ("boxes", "captions"):
        raise InputError(f"{name} gives {named.gives}, and no boxes")
    file = fetch(named.weights)
    vocabulary = fetch(named.vocabulary) if named.vocabulary else None
    try:
        checkpoint = import_weights(file, vocabulary)
        expected = f"a {named.network} that reads {named.inputs} and gives {named.gives}"
        if _kind(checkpoint.info) != expected:
            raise InputError(f"{file} holds {_kind(checkpoint.info)}, but {name} is {expected}")
    except InputError as error:
        raise InputError(f"{error}. Delete that file to fetch it again from {named.weights.url}") from None
    return checkpoint


def _kind(info: ModelInfo) -> str:
    """Imported weights in the words of the table of published ones."""
    features = info.settings["features"]
    inputs = ", ".join(["xyz", *(name for name in ("color", "multiview", "normal") if features[name])])
    gives = "captions" if info.captions else "boxes"
    return f"a {info.origin['imported']} that reads {inputs} and gives {gives}"


def _load(path: Path) -> Any:
    scalar: Any = np.float64().__reduce__()[0]
    harmless: list[Any] = [
        argparse.Namespace,
        np.dtype,
        np.dtypes.Float64DType,
        np.dtypes.Float32DType,
        scalar,
    ]
    # A file written under NumPy 1 has another name for its scalars.
    with torch.serialization.safe_globals([*harmless, (scalar, "numpy.core.multiarray.scalar")]):
        return load_tensors(path)


def _convert(content: Any, path: Path, vocabulary: Path | None, position: PositionKind) -> Checkpoint:
    state = (
        content.get("model", content.get("model_state_dict", content)) if isinstance(content, dict) else None
    )
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        state = {}
    state = {str(name).removeprefix("module."): value for name, value in state.items()}
    if "detector.tokenizer.mlp_module.layer0.conv.weight" in state:
        found = _vote2cap(state, content.get("args"), path)
    elif "backbone_net.sa1.mlp_module.layer0.conv.weight" in state:
        found = _spacap3d(state, position, path)
    else:
        raise InputError(
            f"{path} holds another network: only Vote2Cap-DETR, its ++, SpaCap3D and VoteNet can be imported"
        )

    words = None
    if (embedding := found.weights.get("decoder.embedding.weight")) is not None:
        if vocabulary is None:
            raise InputError(
                f"{path} holds a {found.name} captioner, whose words are in a file of their own: "
                "run `densecap3d import-weights` with --vocabulary, such as ScanRefer_vocabulary.json"
            )
        if len(words := list(read_vocabulary(vocabulary).words)) != len(embedding):
            raise InputError(
                f"{vocabulary} has {len(words)} words, but {path} was trained with {len(embedding)}"
            )
    network = to_plain(found.architecture)
    info = ModelInfo(
        found.module,
        {"network": network, "features": to_plain(found.features), "points": POINTS},
        words,
        captions=words is not None,
        architecture={"class_path": class_path(type(found.architecture)), "init_args": network},
        beams=found.beams,
        cut=found.cut,
        origin={"imported": found.name, "chosen_by": f"the authors of {path.name}"},
        run={"data": {"tokens": found.tokens}},
    )
    weights = {
        f"network.{name}": v.float() if v.is_floating_point() else v for name, v in found.weights.items()
    }
    content = {"state_dict": weights, "pytorch-lightning_version": version("lightning"), KEY: to_plain(info)}
    with torch.random.fork_rng(devices=[]):
        rebuild(checkpoint := Checkpoint.of(content, path))  # which proves that every tensor has its place
    return checkpoint


def _features(first_layer: Tensor, name: str, path: Path) -> Features:
    if (channels := first_layer.shape[1]) not in PUBLISHED_FEATURES:
        raise InputError(
            f"{path} is a {name} for {channels} channels; published ones take {sorted(PUBLISHED_FEATURES)}"
        )
    return PUBLISHED_FEATURES[channels]


def _vote2cap(state: Weights, args: Any, path: Path) -> Recognised:
    if isinstance(args, argparse.Namespace):
        used = (bool(vars(args).get(f"use_{name}")) for name in ("color", "normal", "multiview"))
        features = Features(*used, height=not vars(args).get("no_height"))  # type: ignore[misc]
    else:
        features = _features(state["detector.tokenizer.mlp_module.layer0.conv.weight"], "Vote2Cap-DETR", path)
    if any(name.startswith("detector.revoting_module.") for name in state):
        weights = dict(rename(state, VOTE2CAP_PP))
        return Recognised(
            "Vote2Cap-DETR++", "Vote2CapPPModule", Vote2CapPPConfig(), features, weights, 5, "utterance"
        )
    config = BiCAConfig(DetrConfig(sample="tokens"), context="none")
    return Recognised(
        "Vote2Cap-DETR", "BiCAModule", config, features, dict(rename(state, VOTE2CAP)), 5, "utterance"
    )


def _spacap3d(state: Weights, position: PositionKind, path: Path) -> Recognised:
    weights = dict(rename(state, SPACAP3D))
    if len(weights.get("detector.head.output.bias", ())) == MASK_VOTENET_OUTPUTS:
        raise InputError(f"{path} holds Scan2Cap's mask VoteNet, which is another network")
    if any(name.startswith("caption.") for name in weights) and "decoder.embedding.weight" not in weights:
        raise InputError(f"{path} holds another captioner on VoteNet, such as Scan2Cap, and not SpaCap3D")
    features = _features(weights["detector.backbone.level1.mlp.linears.0.weight"], "VoteNet", path)
    if "decoder.embedding.weight" not in weights:
        return Recognised(
            "VoteNet", "SpaCap3DModule", SpaCap3DConfig(), features, weights, 1, "given", VOTENET_CUT
        )

    # An early guide stores cross-attention too, but never trains it, so its norms are still the identity.
    late = any(value.any() for name, value in weights.items() if name.endswith("cross_norm.bias"))
    if not late:
        weights = {name: value for name, value in weights.items() if ".cross_" not in name}
    if (first := weights.get("context.position.mlp.linears.0.weight")) is None:
        position = "sinusoid"
    elif first.shape[1] == 6:
        position = "box"
    config = SpaCap3DConfig(
        encoder_layers=sum(
            name.startswith("context.") and name.endswith("self_norm.bias") for name in weights
        ),
        position=position,
        relations="relations.first.weight" in weights,
        guide="late" if late else "early",
    )
    name = f"SpaCap3D ({config.guide} guide, position: {position})"
    return Recognised(name, "SpaCap3DModule", config, features, weights, 1, "given", VOTENET_CUT)
