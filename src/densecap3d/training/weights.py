"""Where a module's weights come from: a checkpoint of its own, the parts of another's, or chance."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from densecap3d.checkpoints.class_rows import take_class_rows
from densecap3d.checkpoints.format import KEY, Checkpoint, ModelInfo
from densecap3d.checkpoints.rebuild import defined_in, handed_in, module_class, rebuild
from densecap3d.checkpoints.settings import arguments, class_path, to_plain
from densecap3d.checkpoints.transfer import Meaning, check_same_network, matches, transfer
from densecap3d.structures.dotted import flatten
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features
from densecap3d.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from densecap3d.training.module import CaptioningModule


def describe(module: "CaptioningModule", custom: bool) -> ModelInfo:
    """The module's entry in a checkpoint."""
    settings = to_plain({**module.hparams, "features": module.features or Features()})
    for part, folder in pretrained_folders(
        settings
    ).items():  # it is in the weights, and its place is private
        settings[part]["init_args"]["name"] = Path(folder).name
    config, vocabulary = module.config, module.vocabulary
    return ModelInfo(
        type(module).__name__,
        settings,
        list(vocabulary.words) if vocabulary else None,
        module.can_caption,
        architecture={"class_path": class_path(type(config)), "init_args": to_plain(config)}
        if config
        else None,
        custom=custom,
        beams=module.beams,
        captioner=module.network.decoder.export() if vocabulary else {},
        classes=list(module.classes),
        generated=module.generated,
        cut=module.cut,
        provenance=module.provenance,
        defined_in=defined_in(type(module)),
    )


def pretrained_folders(settings: Mapping[str, Any]) -> dict[str, str]:
    """For each handed-in part whose `name` is a folder, and not a model on the hub, that folder."""
    names = {name: str(part.get("init_args", {}).get("name")) for name, part in handed_in(settings).items()}
    return {part: name for part, name in names.items() if Path(name).is_absolute() or Path(name).is_dir()}


def accepted_settings(kind: type, saved: dict[str, Any]) -> dict[str, Any]:
    """The saved settings without those that a subclass gave its parent itself."""
    accepted = inspect.signature(kind).parameters
    passes_on = any(one.kind is one.VAR_KEYWORD for one in accepted.values())
    return {name: value for name, value in saved.items() if passes_on or name in accepted}


def construct(asked: type | None, checkpoint: Checkpoint, settings: dict[str, Any]) -> Any:
    """A module with a checkpoint's settings, and no network yet. Its class is the `asked` one, if any."""
    with checkpoint.reading_settings():
        kind = asked or module_class(checkpoint.info)
        return kind(**arguments(kind, accepted_settings(kind, checkpoint.info.settings)) | settings)


def take_inputs(module: "CaptioningModule", checkpoint: Checkpoint) -> None:
    """Take over a checkpoint's input channels, or refuse it if the module is set to others."""
    with checkpoint.reading_settings():
        saved = Features(**checkpoint.info.settings["features"])
    if module.features not in (None, saved):
        raise InputError(
            f"{checkpoint.path} was trained on {saved}, but the model is set to {module.features}"
        )
    module.features = saved


def restore(module: "CaptioningModule", checkpoint: Checkpoint, *, whole: bool) -> None:
    """Build and load the network that a checkpoint holds; unless `whole`, only its trained parts."""
    info = checkpoint.info
    check_same_network(module.info(), checkpoint)
    take_inputs(module, checkpoint)
    module.classes = tuple(info.classes)
    module.build(
        Vocabulary(info.vocabulary) if info.vocabulary and (whole or info.captions) else None, info.captioner
    )
    if whole:
        build_objectives(module)
        checkpoint.load_into(module)
    else:
        checkpoint.load_network(module.network)
        for name, part in module.named_children():  # what a subclass has added
            if name not in ("network", "objectives"):
                checkpoint.load_into(part, f"{name}.")
    module.has_weights, module.can_caption, module.generated = True, info.captions, info.generated
    module.cut, module.provenance, module.untrained = info.cut, info.provenance, []
    module.origin = {"file": str(checkpoint.path)} | info.origin


def start(
    module: "CaptioningModule", words: Vocabulary | None, classes: Sequence[str], initial: Checkpoint | None
) -> None:
    """Build the network for a new run on these words and classes, with the parts that `initial` has."""
    module.classes, exported = tuple(classes), None
    class_axes: dict[str, int] = {}
    if initial:
        info = initial.info
        if module.init_captions and info.captions:
            words = Vocabulary(info.vocabulary or ()).extended(words or Vocabulary())
            same = Meaning(info).settings.get("captioner.name") == Meaning(module.info()).settings.get(
                "captioner.name"
            )
            exported = info.captioner if same else None
        if tuple(info.classes) != module.classes:
            class_axes = _class_axes(module, words)
    build_objectives(module.build(words, exported))
    module.cut, module.untrained = None, ["detector"]
    if initial:
        by_class, untrained = take_class_rows(
            module.network, initial.weights("network."), class_axes, initial.info.classes, module.classes
        )
        taken, sentence = transfer(
            initial, module.info(), named_parts(module), module.init_captions, by_class, bool(untrained)
        )
        module.can_caption = "decoder" in taken
        module.cut = None if class_axes else initial.info.cut
        module.untrained = [name for name in untrained if name.startswith("detector.")]
        rank_zero_info(sentence)
    module.has_weights = True


def in_memory(module: "CaptioningModule") -> Checkpoint:
    """The present weights as a checkpoint."""
    content = {"state_dict": module.state_dict(), KEY: to_plain(module.info())}
    return Checkpoint.of(content, Path(f"a checkpoint of this {type(module).__name__}"))


def prove_readable(module: "CaptioningModule") -> None:
    """Refuse a model whose checkpoints would not give it back, before it has trained for days."""
    with torch.random.fork_rng(devices=[]):
        trained, module.can_caption = module.can_caption, module.vocabulary is not None
        checkpoint, module.can_caption = in_memory(module), trained
        construct(type(module), checkpoint, {})
        rebuild(checkpoint)


def report_replaced(module: "CaptioningModule") -> None:
    """Say which of the model's settings the handed-in parts leave unread."""
    for part in handed_in(module.hparams) if module.config else ():
        names = list(flatten(to_plain(module.config)))
        unread = [name for name in names if matches(name, module.config.replaced.get(part, ()))]  # type: ignore[union-attr]
        rank_zero_info(f"The {part} is handed in, and has its own settings in place of {', '.join(unread)}.")


def build_objectives(module: "CaptioningModule") -> None:
    """Construct the handed-in objectives for the present network."""
    for name, make in module.objective_classes.items():
        module.objectives[name] = make(module.network).to(module.device)


def named_parts(module: "CaptioningModule") -> dict[str, nn.Module]:
    """The network's children, the objectives and the module's other children, under their weights' prefix."""
    parts = {f"network.{name}": part for name, part in module.network.named_children()}
    parts |= {f"objectives.{name}": part for name, part in module.objectives.items()}
    parts |= {name: part for name, part in module.named_children() if name not in ("network", "objectives")}
    return {name: part for name, part in parts.items() if part.state_dict()}


def _class_axes(module: "CaptioningModule", words: Vocabulary | None) -> dict[str, int]:
    """The network's tensors whose shape changes with the number of classes, each with the axis that does."""
    classes, channels = module.classes, (module.features or Features()).channels

    def shapes(names: tuple[str, ...]) -> dict[str, torch.Size]:
        module.classes = names
        state = module.build_network(channels, len(words or ())).state_dict()
        return {name: value.shape for name, value in state.items()}

    larger = shapes((*classes, "one more"))
    return {
        name: axis
        for name, shape in shapes(classes).items()
        for axis, length in enumerate(shape)
        if length != larger.get(name, shape)[axis]
    }
