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

MODULES: dict[tuple[str | None, str], Any] = {}
"""Every imported subclass of our LightningModule, by `defined_in` and its name."""


def defined_in(kind: type) -> str | None:
    """The Python module of a class of the user's own, or None for one of ours."""
    return None if kind.__module__.startswith("densecap3d.") else kind.__module__


def module_class(info: ModelInfo) -> Any:
    """The class of the module that wrote a checkpoint. A user's class may have moved to another file."""
    if (info.defined_in, info.model) in MODULES:
        return MODULES[info.defined_in, info.model]
    moved = [kind for (home, name), kind in MODULES.items() if home is not None and name == info.model]
    if not moved:
        raise NotImported(f"it holds a {info.model}")
    return moved[-1]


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
