"""Import the checkpoints of Vote2Cap-DETR, SpaCap3D and Scan2Cap's VoteNet."""

import argparse
from pathlib import Path
from typing import Any, Literal

import lightning
import numpy as np
import torch
from torch import Tensor

from densecap3d.formats.vocabulary import read_vocabulary
from densecap3d.inference.renaming import SPACAP3D, VOTE2CAP, rename
from densecap3d.models.bica import BiCAConfig
from densecap3d.models.detr import DetrConfig
from densecap3d.models.spacap3d import PositionKind, SpaCap3DConfig
from densecap3d.models.votenet import HEAD
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features
from densecap3d.training import BiCAModule, CaptioningModule, SpaCap3DModule
from densecap3d.training.checkpoints import KEY, Checkpoint, is_ours, load_tensors, load_weights, to_plain

Weights = dict[str, Tensor]

VOTENET_FEATURES = {
    features.channels: features
    for features in (
        Features(color=False, normal=False),
        Features(normal=False),
        Features(),
        Features(color=False, normal=False, multiview=True),
        Features(color=False, multiview=True),
    )
}


def open_weights(path: Path) -> Checkpoint:
    """One of our checkpoints, or a published detector, which needs no vocabulary to be imported."""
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


def _convert(content: Any, path: Path, vocabulary_path: Path | None, position: PositionKind) -> Checkpoint:
    state = (
        content.get("model", content.get("model_state_dict", content)) if isinstance(content, dict) else None
    )
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        state = {}
    state = {str(name).removeprefix("module."): value for name, value in state.items()}
    module: CaptioningModule
    run: dict[str, Any] = {}
    if "detector.tokenizer.mlp_module.layer0.conv.weight" in state:
        name, module, weights = _vote2cap(state, content.get("args"), path)
        run = {"data": {"tokens": "utterance"}}
    elif "backbone_net.sa1.mlp_module.layer0.conv.weight" in state:
        name, module, weights = _spacap3d(state, position, path)
    else:
        raise InputError(
            f"{path} holds another network: only Vote2Cap-DETR, SpaCap3D and VoteNet can be imported"
        )

    vocabulary = None
    if (embedding := weights.get("decoder.embedding.weight")) is not None:
        if vocabulary_path is None:
            raise InputError(
                f"{path} holds a {name} captioner, whose words are in a file of their own: "
                "run `densecap3d import-weights` with --vocabulary, such as ScanRefer_vocabulary.json"
            )
        if len(vocabulary := read_vocabulary(vocabulary_path)) != len(embedding):
            raise InputError(
                f"{vocabulary_path} has {len(vocabulary)} words, but {path} was trained with {len(embedding)}"
            )
    load_weights(module.build(vocabulary).network, weights, path)
    module.can_caption, module.run_config = vocabulary is not None, run
    module.origin = {"imported": name, "chosen_by": f"the authors of {path.name}"}
    state = {"state_dict": module.state_dict(), "pytorch-lightning_version": lightning.__version__}
    return Checkpoint.of(state | {KEY: to_plain(module.info())}, path)


def _vote2cap(state: Weights, args: Any, path: Path) -> tuple[str, CaptioningModule, Weights]:
    if not isinstance(args, argparse.Namespace):
        raise InputError(f"{path} has no `args` entry, which says what input channels it was trained on")
    flags = vars(args)
    if str(flags.get("detector")).endswith("v2"):
        raise InputError(f"{path} holds Vote2Cap-DETR++, which is another network")
    used = (bool(flags.get(f"use_{name}")) for name in ("color", "normal", "multiview"))
    features = Features(*used, height=not flags.get("no_height"))  # type: ignore[misc]
    module = BiCAModule(BiCAConfig(DetrConfig(sample="tokens"), context="none"), features=features)
    return "Vote2Cap-DETR", module, dict(rename(state, VOTE2CAP))


def _spacap3d(state: Weights, position: PositionKind, path: Path) -> tuple[str, CaptioningModule, Weights]:
    weights = dict(rename(state, SPACAP3D))
    if len(weights.get("detector.head.output.bias", ())) == sum(HEAD.values()) - 4:
        raise InputError(f"{path} holds Scan2Cap's mask VoteNet, which is another network")
    if any(name.startswith("caption.") for name in weights) and "decoder.embedding.weight" not in weights:
        raise InputError(f"{path} holds another captioner on VoteNet, such as Scan2Cap, and not SpaCap3D")
    channels = weights["detector.level1.mlp.linears.0.weight"].shape[1]
    if channels not in VOTENET_FEATURES:
        raise InputError(
            f"{path} is a VoteNet for {channels} channels; published ones take {list(VOTENET_FEATURES)}"
        )
    features = VOTENET_FEATURES[channels]
    if "decoder.embedding.weight" not in weights:
        return "VoteNet", SpaCap3DModule(features=features), weights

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
    return (
        f"SpaCap3D ({config.guide} guide, position: {position})",
        SpaCap3DModule(config, features=features),
        weights,
    )
