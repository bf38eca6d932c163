"""Which parameters a phase trains, and with what optimiser."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from densecap3d.checkpoints.settings import constructed_class, to_plain
from densecap3d.checkpoints.transfer import matches
from densecap3d.structures.errors import InputError
from densecap3d.training.muon import Muon, hidden_matrices
from densecap3d.training.phases import OptimizerChoice

USUAL_PARTS = ("detector", "context", "relations", "prompter", "decoder")
"""A recipe may freeze these in a model that lacks them."""


def short_name(name: str) -> str:
    """A module's or parameter's name as patterns see it: within the network, if it is there."""
    return name.removeprefix("network.")


def lies_in(name: str, patterns: Sequence[str]) -> bool:
    """Whether the patterns name this module or parameter, or a module that holds it."""
    return matches(short_name(name), [*patterns, *(f"{pattern}.*" for pattern in patterns)])


class Freezer:
    """Freezes by name pattern, and thaws only what it froze: a layer that was frozen in code stays so."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters: list[nn.Parameter] = []
        self.layers: list[nn.Module] = []

    def check(self, patterns: Sequence[str], setting: str) -> None:
        """Refuse patterns that name nothing."""
        names = [
            short_name(name) for name, _ in (*self.module.named_modules(), *self.module.named_parameters())
        ]
        for pattern in set(patterns) - set(USUAL_PARTS):
            if not any(matches(name, [pattern]) for name in names):
                parts = dict.fromkeys(
                    short_name(name).split(".")[0] for name, _ in self.module.named_parameters()
                )
                raise InputError(
                    f"{setting} names {pattern}, which matches nothing; the parts are {', '.join(parts)}"
                )

    def freeze(self, patterns: Sequence[str] = ()) -> None:
        """Freeze what the patterns name, in place of what was frozen before."""
        self._set(trains=True)
        named, layers = self.module.named_parameters(), self.module.named_modules()
        self.parameters = [value for name, value in named if value.requires_grad and lies_in(name, patterns)]
        self.layers = [layer for name, layer in layers if layer.training and lies_in(name, patterns)]
        self._set(trains=False)

    def _set(self, trains: bool) -> None:
        for parameter in self.parameters:
            parameter.requires_grad_(trains)
        for layer in self.layers:
            layer.training = trains


def check_optimizer(choice: OptimizerChoice, decoupled: bool) -> None:
    """Refuse an optimiser with settings that the schedule would override."""
    if choice == "muon" and not decoupled:
        raise InputError("muon has no L2 penalty: set schedule.decoupled to true")
    if isinstance(choice, str):
        if choice not in ("adam", "muon"):
            raise InputError(f"the optimizer is adam, muon or a class, not {choice!r}")
        return
    given, defaults = (to_plain(one)["init_args"] for one in (choice, constructed_class(choice)))
    for name, ours in {"lr": "schedule.<phase>.lr", "weight_decay": "schedule.weight_decay"}.items():
        if given.get(name) != defaults.get(name):
            raise InputError(f"the optimizer's {name} is not used: set {ours}")


def make_optimizer(
    module: nn.Module, choice: OptimizerChoice, untrained: Sequence[str] = ()
) -> torch.optim.Optimizer:
    """One optimiser for all of the module.

    Each group says its `part`, whether it `decays`, and whether it is among the `untrained` layers.
    """
    parts: dict[tuple[str, bool], dict[bool, list[nn.Parameter]]] = defaultdict(lambda: {True: [], False: []})
    for name, value in module.named_parameters():
        part = short_name(name).split(".")[0]
        parts[part, lies_in(name, untrained)][value.ndim > 0].append(value)  # scalar gates do not decay
    groups: list[dict[str, Any]] = [
        {"params": parameters, "part": part, "decays": decays, "untrained": new}
        for (part, new), kinds in parts.items()
        for decays, parameters in kinds.items()
        if parameters
    ]
    groups.sort(key=lambda group: not group["untrained"])  # a part's logged rate is its last group's
    if choice == "muon":
        return Muon(groups, hidden_matrices(module))
    optimizer = torch.optim.Adam(groups, fused=True) if isinstance(choice, str) else choice(groups)
    optimizer.register_step_post_hook(_decay)
    return optimizer


def set_decay(group: dict[str, Any], rate: float, decoupled: bool) -> None:
    """Set a group's weight decay. An optimiser that cannot decouple it leaves that to us."""
    rate, able = rate * group["decays"], "decoupled_weight_decay" in group
    group["weight_decay"], group["own_decay"] = (rate, 0) if able or not decoupled else (0, rate)
    if able:
        group["decoupled_weight_decay"] = decoupled


@torch.no_grad()
def _decay(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for value in group["params"] if group.get("own_decay") else ():
            if value.grad is not None:
                value.mul_(1 - group["lr"] * group["own_decay"])
