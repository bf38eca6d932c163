"""The checkpoint format, and reading and writing it safely.

A checkpoint is Lightning's dictionary with one more entry, `densecap3d`, which holds a `ModelInfo` as plain
values. That and `state_dict` are all it takes to run the model.
"""

import dataclasses
import io
import pickle
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor, nn

from densecap3d.formats.atomic import atomic_path
from densecap3d.formats.limits import MAX_CHECKPOINT_BYTES, check_size
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.errors import InputError

KEY = "densecap3d"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ModelInfo:
    """What a checkpoint says about its weights."""

    model: str  # the name of the module's class, which is looked up and never imported
    settings: dict[str, Any]  # the arguments of its constructor
    vocabulary: list[str] | None  # None if the weights are a detector's only
    captions: bool  # whether the parts beyond the detector have been trained
    origin: dict[str, Any] = field(default_factory=dict)  # how these weights were chosen
    run: dict[str, Any] = field(default_factory=dict)  # the other sections of the run's config
    classes: list[str] = field(default_factory=lambda: list(CLASSES))
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint in memory, and where it came from."""

    path: Path
    info: ModelInfo
    content: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read one of our checkpoints."""
        return cls.of(load_tensors(path), path)

    @classmethod
    def of(cls, content: Any, path: Path) -> Self:
        """Check what was read from `path`."""
        if not is_ours(content):
            raise InputError(
                f"{path} is not a densecap3d checkpoint; `densecap3d import-weights` converts published ones"
            )
        if (version := content[KEY].get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{path} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade densecap3d"
            )
        try:
            info = ModelInfo(**content[KEY])
        except TypeError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        sections = all(isinstance(part, dict) for part in (info.settings, info.origin, info.run))
        if not sections or not all(isinstance(value, Tensor) for value in content["state_dict"].values()):
            raise InputError(f"{path} is damaged: its settings or weights are of the wrong type")
        if info.classes != list(CLASSES):
            raise InputError(f"{path} was trained on other classes than ScanRefer's {len(CLASSES)}")
        if _names_code([info.settings, info.run]):
            raise InputError(
                f"{path} names a class to import in its settings, which no checkpoint of ours does"
            )
        return cls(path, info, content)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The network's state."""
        return {name.removeprefix("network."): value for name, value in self.content["state_dict"].items()}


def is_ours(content: Any) -> bool:
    """Whether a file's content claims to be one of our checkpoints."""
    return (
        isinstance(content, dict)
        and isinstance(content.get(KEY), dict)
        and isinstance(content.get("state_dict"), dict)
    )


def load_tensors(path: Path) -> Any:
    """Read a PyTorch file onto the CPU without running code from it."""
    check_size(path, MAX_CHECKPOINT_BYTES)
    with path.open("rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            cause = (
                "it is not a PyTorch file, or it holds objects other than tensors, whose code we do not run"
            )
        except Exception as error:  # a damaged archive fails in many ways
            cause = f"it is cut short or not a PyTorch file ({type(error).__name__})"
    raise InputError(f"cannot read {path}: {cause}")


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], path: Path, prefix: str = "") -> None:
    """Load all of the weights under `prefix` into all of the module, or say how the two differ."""
    found = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    wanted = module.state_dict()
    faults = [f"{prefix}{name} is missing" for name in wanted if name not in found]
    for name, value in found.items():
        if name not in wanted:
            faults.append(f"{prefix}{name} has no place")
        elif value.shape != wanted[name].shape:
            faults.append(f"{prefix}{name} is {tuple(value.shape)} instead of {tuple(wanted[name].shape)}")
        elif not value.isfinite().all():
            faults.append(f"{prefix}{name} is not finite")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise InputError(f"the weights in {path} do not fit this network: {', '.join(faults[:3])}{more}")
    module.load_state_dict(found)


class AtomicCheckpointIO(CheckpointIO):
    """Replaces a checkpoint only once the new one is whole and on the disk, and reads only our format."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        buffer = io.BytesIO()  # PyTorch's own writer hides the cause of a failed write
        torch.save(checkpoint, buffer)
        try:
            with atomic_path(Path(path), durable=True) as scratch:
                scratch.write_bytes(buffer.getbuffer())
        except OSError as error:
            raise InputError(
                f"cannot write {path}: {error.strerror}. An earlier file of that name is whole"
            ) from None

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return Checkpoint.read(Path(path)).content

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


def to_plain(value: Any) -> Any:
    """Settings as the dictionaries, lists and scalars that a checkpoint may hold."""
    if dataclasses.is_dataclass(value):
        value = {item.name: getattr(value, item.name) for item in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def from_plain(kind: Any, value: Any) -> Any:
    """Undo `to_plain`, by calling `kind` on a dictionary. Only classes in type hints are ever built."""
    if isinstance(value, list):
        return tuple(value)
    if not isinstance(value, dict):
        return value
    if isinstance(kind, types.UnionType):
        kind = typing.get_args(kind)[0]
    hints: dict[str, Any] = {}
    for base in reversed(kind.__mro__):  # a constructor may pass keywords on to its parent's
        if base is kind or base.__module__.startswith(KEY):
            hints |= typing.get_type_hints(base.__init__)
    return kind(**{name: from_plain(hints[name], item) for name, item in value.items()})


def _names_code(value: Any) -> bool:
    if isinstance(value, dict):
        return _names_code([*value, *value.values()])
    if isinstance(value, list | tuple):
        return any(map(_names_code, value))
    return isinstance(value, str) and "class_path" in value
