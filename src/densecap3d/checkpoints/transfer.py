"""Starting a model from another's weights, part by part, wherever they would mean what they meant."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from densecap3d.checkpoints.format import Checkpoint, ModelInfo, misfits
from densecap3d.checkpoints.rebuild import MODULES, handed_in
from densecap3d.checkpoints.settings import from_plain, to_plain
from densecap3d.models.network import Architecture
from densecap3d.structures.dotted import flatten
from densecap3d.structures.errors import InputError
from densecap3d.structures.names import composed
from densecap3d.text.vocabulary import UNK

NOT_OF_THE_NETWORK = (
    "features.*",
    "points",
    "loss.*",
    "noise.*",
    "objectives*",
    "detection_loss*",
    "decoding",
    "samples",
)
FREE_IN_ANY_PART = ("*dropout*", "*.centers", "*.neighbors", "captioner.tune", "captioner.length")
DETECTOR = ("network.detector.*", "backbone.*", "detector.*")
DECODER = ("captioner.*",)
OF_OUR_PARTS = ("network", "network.*", "backbone", "detector", "captioner", *DETECTOR, *DECODER)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a dotted name fits one of the shell-style patterns."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


class Meaning:
    """The settings that decide how a model reads its weights, under their names on the command line."""

    def __init__(self, info: ModelInfo) -> None:
        self.info, self.kind, self.free = info, info.model, [*FREE_IN_ANY_PART]
        self.free += getattr(MODULES.get((info.defined_in, info.model)), "free", ())
        arguments = {k: v for k, v in flatten(info.settings).items() if not matches(k, NOT_OF_THE_NETWORK)}
        self.added: dict[str, Any] = {}  # the arguments that a subclass adds to those of our model
        if info.architecture is None:  # any argument of such a module may shape any part
            self.settings = arguments
            return
        self.added = {name: value for name, value in arguments.items() if not matches(name, OF_OUR_PARTS)}
        architecture, parts = from_plain(Architecture, info.architecture), handed_in(info.settings)
        unread = [pattern for part in parts for pattern in architecture.replaced.get(part, ())]
        self.kind = type(architecture).__name__
        self.free += [f"network.{pattern}" for pattern in (*architecture.free, *unread)]
        self.settings = flatten({"network": to_plain(architecture), **parts}) | self.added
        self.detector_config = type(getattr(architecture, "detector", None)).__name__

    def part_class(self, part: str) -> str:
        """What tells a part from one of another class."""
        if part == "detector" and self.info.architecture:
            own = self.detector_config
            return " on ".join(
                self.settings.get(f"{name}.class_path", own) for name in ("detector", "backbone")
            )
        return self.settings.get("captioner.class_path", self.kind) if part == "decoder" else self.kind

    def differences(self, other: "Meaning", part: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The other's values of a part's settings where they differ: those that matter, and the free ones."""
        fixed: dict[str, Any] = {}
        free: dict[str, Any] = {}
        for name, value in other.settings.items():
            owner = "detector" if matches(name, DETECTOR) else "decoder" if matches(name, DECODER) else None
            concerns = owner == part or (owner is None and (part != "detector" or not self.info.architecture))
            if concerns and self.settings.get(name, value) != value:
                (free if matches(name, self.free) else fixed)[name] = value
        return fixed, free


def check_same_network(own: ModelInfo, checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint whose trained weights this model would read differently."""
    with checkpoint.reading_settings():
        ours, theirs = Meaning(own), Meaning(checkpoint.info)
    for part in ("detector", "decoder") if checkpoint.info.captions else ("detector",):
        if ours.part_class(part) != theirs.part_class(part):
            raise _other_class(checkpoint, part, ours, theirs)
        if fixed := ours.differences(theirs, part)[0]:
            raise InputError(f"{checkpoint.path} has another {part}: to use it, set {_flags(fixed)}")
    added = {name: value for name, value in theirs.added.items() if not matches(name, ours.free)}
    if fixed := {name: value for name, value in added.items() if ours.added.get(name, value) != value}:
        raise InputError(f"{checkpoint.path} has another network: to use it, set {_flags(fixed)}")


def transfer(
    checkpoint: Checkpoint,
    own: ModelInfo,
    parts: dict[str, nn.Module],
    captions: bool,
    by_class: Mapping[str, Tensor],
    new_classes: bool,
) -> tuple[list[str], str]:
    """Load the checkpoint's parts that this model has too. Returns their names, and a sentence about them.

    A part of another class starts anew. One of the same class with other settings is refused.

    Args:
        checkpoint: The weights.
        own: The model's own description.
        parts: Its parts, under the prefix of their weights, the detector first.
        captions: Take the trained parts beyond the detector too.
        by_class: If the classes differ, the network's tensors that depend on them, fitted to this model's.
        new_classes: Whether any of those holds untrained values.
    """
    with checkpoint.reading_settings():
        ours, theirs = Meaning(own), Meaning(checkpoint.info)
    taken, notes = list[str](), dict[str, Any]()
    for prefix, module in parts.items():
        part, weights = prefix.removeprefix("network."), checkpoint.weights(f"{prefix}.")
        same_class = ours.part_class(part) == theirs.part_class(part)
        if part == "detector" and not same_class and (own.architecture or checkpoint.info.architecture):
            raise _other_class(checkpoint, part, ours, theirs)
        if part != "detector" and not (captions and checkpoint.info.captions and same_class and weights):
            continue
        fixed, free = ours.differences(theirs, part)
        state = module.state_dict()
        for name in weights.keys() & state.keys():
            if f"{part}.{name}" in by_class:
                weights[name] = by_class[f"{part}.{name}"]
            elif part == "decoder":
                weights[name] = _with_new_words(weights[name], state[name], checkpoint.info, own)
        faults = misfits(module, weights, f"{part}.")
        if fixed or faults:
            remedy = f"To use it, set {_flags(fixed | free)}" if fixed or free else "Change this one to fit"
            if part != "detector":
                remedy += ", or take only the detector with --model.init_captions false"
            raise InputError(f"{checkpoint.path} has another {part}{f' ({faults})' * bool(faults)}. {remedy}")
        module.load_state_dict(weights)
        taken.append(part)
        notes |= free

    new = [name for prefix in parts if (name := prefix.removeprefix("network.")) not in taken]
    if new_classes:
        count = len({*map(composed, own.classes)} - {*map(composed, checkpoint.info.classes)})
        new.append(
            f"{count} of {len(own.classes)} classes" if count else "your layers that depend on the classes"
        )
    if "decoder" in taken and (words := len(own.vocabulary or ()) - len(checkpoint.info.vocabulary or ())):
        new.append(f"{words:,} words")
    sentence = f"Took {', '.join(taken)} from {checkpoint.path}." + f" New: {', '.join(new)}." * bool(new)
    return taken, sentence + f" It was trained with {_flags(notes)}." * bool(notes)


def _with_new_words(saved: Tensor, fresh: Tensor, theirs: ModelInfo, ours: ModelInfo) -> Tensor:
    """Grow a tensor with a row for each word. New words start close to `unk`, so that they are unlikely."""
    known, words = len(theirs.vocabulary or ()), len(ours.vocabulary or ())
    if known == words or saved.shape != (known, *fresh.shape[1:]) or fresh.shape[:1] != (words,):
        return saved
    grown = saved[UNK] + 0.1 * fresh.cpu()
    grown[:known] = saved
    return grown


def _other_class(checkpoint: Checkpoint, part: str, ours: Meaning, theirs: Meaning) -> InputError:
    held, wanted = checkpoint.info.model, ours.info.model
    if held != wanted:
        return InputError(
            f"{checkpoint.path} holds a {held}, not a {wanted}, and its {part} is of another class"
        )
    return InputError(
        f"{checkpoint.path} has another {part}: {theirs.part_class(part)}, not {ours.part_class(part)}"
    )


def _flags(settings: dict[str, Any]) -> str:
    values = {
        name: v if isinstance(v, str) else json.dumps(v).replace(" ", "") for name, v in settings.items()
    }
    return " ".join(f"--model.{name} {value}" for name, value in values.items())
