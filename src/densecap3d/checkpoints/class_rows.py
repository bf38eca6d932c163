"""Taking the weights of each class, by its name, into a network with other classes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from densecap3d.models.boxes import BoxEncoder
from densecap3d.models.detr import DetrDetector
from densecap3d.models.fitting import BoxFitter
from densecap3d.models.surroundings import PLACE_CHANNELS, ObjectTokens
from densecap3d.models.votenet import VoteNet
from densecap3d.structures.names import composed


class ClassLayout(NamedTuple):
    """Where the classes lie along the outputs or inputs of a layer."""

    start: int = 0  # how many channels come before them
    widths: tuple[int, ...] = (1,)  # the channels of one class in each of the blocks that follow

    def channels(self, index: int, classes: int) -> list[int]:
        """The channels of one class, if there are this many classes."""
        channels, block = list[int](), self.start
        for width in self.widths:
            channels += range(block + index * width, block + (index + 1) * width)
            block += classes * width
        return channels

    def others(self, length: int, classes: int) -> list[int]:
        """The channels that belong to no class, such as the background's."""
        return [*range(self.start), *range(self.start + classes * sum(self.widths), length)]


LAYOUTS: dict[type[nn.Module], dict[str, ClassLayout]] = {
    DetrDetector: {"class_head.output": ClassLayout(), "token_head.output": ClassLayout()},
    BoxFitter: {"head.2": ClassLayout(6)},
    VoteNet: {"head.output": ClassLayout(7, (1, 3, 1))},
    ObjectTokens: {"mlp.linears.0": ClassLayout(PLACE_CHANNELS + 6)},
    BoxEncoder: {"mlp.0": ClassLayout()},
}
"""Our layers that read or write classes, by their names within the module that holds them."""


def take_class_rows(
    network: nn.Module,
    saved: Mapping[str, Tensor],
    axes: Mapping[str, int],
    old: Sequence[str],
    new: Sequence[str],
) -> tuple[dict[str, Tensor], list[str]]:
    """Fit the saved tensors that depend on the classes to a network with other classes.

    A class that both have keeps its weights, and a new one gets those that the network was built with. So
    does all of a layer of the user's own, unless it has just one row for each class.

    Args:
        network: The network, built for the `new` classes.
        saved: The weights that were trained on the `old` classes.
        axes: For each tensor that depends on the classes, the axis along which it does.
        old: The names of the saved weights' classes.
        new: The names of the network's.

    Returns:
        The tensors in the network's shapes, and the names of those that hold untrained values.
    """
    layouts = {
        f"{holder}.{layer}": layout
        for holder, module in network.named_modules()
        for kind, layers in LAYOUTS.items()
        if isinstance(module, kind)
        for layer, layout in layers.items()
    }
    state, tensors, untrained = network.state_dict(), {}, []
    old, new = list(map(composed, old)), list(map(composed, new))
    shared = [name for name in new if name in old]
    for name in [name for name in axes if name in saved]:
        tensors[name] = state[name].to("cpu", copy=True)
        target, source = tensors[name].movedim(axes[name], 0), saved[name].cpu().movedim(axes[name], 0)
        layout = layouts.get(name.rpartition(".")[0], ClassLayout() if len(target) == len(new) else None)
        if layout is None or len(shared) < len(new):
            untrained.append(name)
        if layout is None:
            continue
        rows, saved_rows = layout.others(len(target), len(new)), layout.others(len(source), len(old))
        for label in shared:
            rows += layout.channels(new.index(label), len(new))
            saved_rows += layout.channels(old.index(label), len(old))
        if source[saved_rows].shape == target[rows].shape:
            target[rows] = source[saved_rows]
        else:  # it differs in more than its classes, which the caller's check of the shapes will name
            tensors[name] = saved[name]
    return tensors, untrained
