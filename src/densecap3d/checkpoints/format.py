"""The checkpoint format.

A checkpoint is Lightning's dictionary with one more entry, `densecap3d`, which holds a `ModelInfo` as plain
values. That and `state_dict` are all it takes to run the model.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from densecap3d.checkpoints.migrations import KEY, MIGRATIONS
from densecap3d.checkpoints.settings import NotImported
from densecap3d.formats.tensors import load_tensors
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.errors import InputError

FORMAT_VERSION = 3


@dataclass(frozen=True)
class ModelInfo:
    """What a checkpoint says about its weights."""

    model: str  # the name of the module's class, which is looked up and never imported
    settings: dict[str, Any]  # the arguments of its constructor
    vocabulary: list[str] | None  # None if the weights are a detector's only
    captions: bool  # whether the parts beyond the detector have been trained
    architecture: dict[str, Any] | None = None  # the class and settings of the network's `Architecture`
    custom: bool = False  # whether it takes the module's own `build_network` to build the network
    beams: int = 1
    captioner: dict[str, str] = field(default_factory=dict)  # what it exported
    classes: list[str] = field(default_factory=lambda: list(CLASSES))
    generated: bool = False  # whether all the rooms that they were trained on are generated
    cut: float | None = None  # the objectness cut that their validation chose, if they had one
    origin: dict[str, Any] = field(default_factory=dict)  # how these weights were chosen
    provenance: dict[str, Any] = field(default_factory=dict)  # what made them; empty if that is not known
    defined_in: str | None = None  # the Python module of a class of the user's own; None for ours
    run_id: str | None = None
    run: dict[str, Any] = field(default_factory=dict)  # the other sections of the run's config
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
        """Check what was read from `path`, and bring it up to today's format in place."""
        if not is_ours(content):
            raise InputError(
                f"{path} is not a densecap3d checkpoint; `densecap3d import-weights` converts published ones"
            )
        if (version := content[KEY].get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{path} has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}: "
                "upgrade densecap3d"
            )
        try:
            for migrate in MIGRATIONS[version - 1 :]:
                migrate(content)
            info = ModelInfo(**content[KEY])
        except (TypeError, KeyError, AttributeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
        parts = info.settings, info.origin, info.provenance, info.run, info.captioner
        sections = all(isinstance(part, dict) for part in parts)
        if not sections or not all(isinstance(value, Tensor) for value in content["state_dict"].values()):
            raise InputError(f"{path} is damaged: its settings or weights are of the wrong type")
        if info.cut is not None and not (isinstance(info.cut, int | float) and 0 <= info.cut <= 1):
            raise InputError(f"{path} is damaged: its cut is {info.cut!r:.20}, and not between 0 and 1")
        return cls(path, info, content)

    def weights(self, prefix: str = "") -> dict[str, Tensor]:
        """The tensors of one submodule, such as "network.detector.", under their names within it."""
        state = self.content["state_dict"]
        return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

    def load_into(self, module: nn.Module, prefix: str = "") -> None:
        """Load all of the weights under `prefix` into all of the module, or say how the two differ."""
        weights = self.weights(prefix)
        if faults := misfits(module, weights, prefix.removeprefix("network.")):
            raise InputError(f"the weights in {self.path} do not fit this network: {faults}")
        module.load_state_dict(weights)

    def load_network(self, network: nn.Module) -> None:
        """Load the parts that were trained: all of the network, or its detector."""
        if self.info.captions:
            self.load_into(network, "network.")
        else:
            self.load_into(network.get_submodule("detector"), "network.detector.")

    @contextmanager
    def reading_settings(self) -> Iterator[None]:
        """Turn any failure to build what the settings describe into a message that names the file."""
        try:
            yield
        except NotImported as error:
            raise NotImported(
                f"{self.path}: {error}. Loading imports nothing, so import the module that defines it first: "
                "with --import MODULE, or the run's --config"
            ) from None
        except (TypeError, KeyError, ValueError) as error:
            raise InputError(
                f"{self.path} has settings that {self.info.model} does not take: {error}"
            ) from None


def is_ours(content: Any) -> bool:
    """Whether a file's content claims to be one of our checkpoints."""
    return (
        isinstance(content, dict)
        and isinstance(content.get(KEY), dict)
        and isinstance(content.get("state_dict"), dict)
    )


def misfits(module: nn.Module, weights: Mapping[str, Tensor], prefix: str) -> str:
    """The first few ways in which the weights are not the module's; empty if there are none."""
    wanted = module.state_dict()
    faults = [f"{prefix}{name} is missing" for name in wanted if name not in weights]
    for name, value in weights.items():
        if name not in wanted:
            faults.append(f"{prefix}{name} has no place")
        elif value.shape != wanted[name].shape:
            faults.append(f"{prefix}{name} is {tuple(value.shape)} instead of {tuple(wanted[name].shape)}")
        elif not value.isfinite().all():
            faults.append(f"{prefix}{name} is not finite")
    return ", ".join(faults[:3]) + (f", and {len(faults) - 3} more" if len(faults) > 3 else "")
