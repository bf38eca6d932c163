"""The network that a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from densecap3d.checkpoints.format import Checkpoint, ModelInfo
from densecap3d.checkpoints.settings import NotImported, from_plain
from densecap3d.models.network import Architecture
from densecap3d.models.parts import Parts
from densecap3d.prediction.decoding import SAMPLES, Method
from densecap3d.prediction.predictor import Predictor
from densecap3d.structures.inputs import Features, Inputs
from densecap3d.text.vocabulary import Vocabulary

MODULES: dict[str, Any] = {}
"""Every imported LightningModule of ours, by the name of its class."""


def module_class(info: ModelInfo) -> Any:
    """The class of the module that wrote a checkpoint."""
    if (kind := MODULES.get(str(info.model))) is None:
        raise NotImported(f"it holds a {info.model}")
    return kind


def handed_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The plain settings of the parts that take the place of a model's own."""
    return {part.name: settings[part.name] for part in fields(Parts) if settings.get(part.name)}


def rebuild(checkpoint: Checkpoint) -> Predictor:
    """The trained parts of a checkpoint's network. Only a module that builds its own has to be imported."""
    info = checkpoint.info
    with checkpoint.reading_settings():
        if info.custom:
            kind = module_class(info)
        else:
            vocabulary = Vocabulary(info.vocabulary or ()) if info.captions else None
            features = Features(**info.settings["features"])
            architecture, parts = (
                from_plain(Architecture, info.architecture),
                from_plain(Parts, handed_in(info.settings)),
            )
            network = architecture.build(features.channels, len(vocabulary or ()), info.classes, parts)
            inputs = Inputs(from_plain(int, info.settings["points"]), features, network.grouping)
            method = Method(info.settings.get("decoding"), info.beams, info.settings.get("samples", SAMPLES))
    if info.custom:
        return kind.from_checkpoint(checkpoint, whole=False).predictor
    if vocabulary:
        network.decoder.setup(vocabulary, info.captioner)
    checkpoint.load_network(network)
    return Predictor(network, inputs, tuple(info.classes), info.captions, method, info.generated)
