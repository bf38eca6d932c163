"""The encoder of ENet (Paszke et al., 2016), as it was trained on ScanNet's frames.

It is for inference alone: loading merges the blocks' batch norms and dropout into their weights.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights
from xxhash import xxh3_128_hexdigest

from densecap3d.formats.downloads import fetch, published
from densecap3d.formats.tensors import load_tensors
from densecap3d.ops.devices import known_device
from densecap3d.structures.errors import InputError

MEAN, STD = (0.496342, 0.466664, 0.440796), (0.277856, 0.28623, 0.291129)
EPS = 0.001
NORM = ("running_mean", "running_var", "weight", "bias")
FIRST_BLOCK = 4
"""The number of the first bottleneck in the published file."""


class Bottleneck(nn.Module):
    """A residual block, which halves the image where it adds channels.

    Args:
        inputs: The channels that come in.
        outputs: The channels that go out.
        dilation: That of the 3 x 3 convolution. None puts a 1 x 5 and a 5 x 1 convolution in its place.
    """

    def __init__(self, inputs: int, outputs: int, dilation: int | None = 1) -> None:
        super().__init__()
        inner, self.added = outputs // 4, outputs - inputs
        if dilation:
            convolutions = [nn.Conv2d(inner, inner, 3, padding=dilation, dilation=dilation)]
        else:
            across = nn.Conv2d(inner, inner, (1, 5), padding=(0, 2), bias=False)
            convolutions = [across, nn.Conv2d(inner, inner, (5, 1), padding=(2, 0))]
        self.reduce = nn.Linear(4 * inputs if self.added else inputs, inner)
        self.middle = nn.Sequential(nn.PReLU(inner), *convolutions, nn.PReLU(inner))
        self.expand = nn.Linear(inner, outputs)
        self.activation = nn.PReLU(outputs)

    def forward(self, x: Tensor) -> Tensor:
        """(B, H, W, inputs), which is overwritten, to (B, H, W, outputs) or to half that height and width."""
        shortcut = x
        if self.added:
            shortcut = F.pad(_max_pool(x), (0, self.added))
            x = x.unflatten(1, (-1, 2)).unflatten(3, (-1, 2)).transpose(2, 3).flatten(3)  # 2 x 2 patches
        inner = _channels_first(self.middle, self.reduce(x))
        pixels = shortcut.flatten(0, 2).addmm_(inner.flatten(0, 2), self.expand.weight.T)
        return self.activation(pixels.add_(self.expand.bias)).view(shortcut.shape)


class ENet(nn.Module):
    """128 features for each 8 x 8 pixels of an image."""

    file_xxh3: str  # the hash of the file that it was loaded from

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 13, 3, stride=2, padding=1)
        self.after_stem = nn.Sequential(nn.BatchNorm2d(16, EPS), nn.PReLU(16))
        self.blocks = nn.Sequential(
            Bottleneck(16, 64),
            *(Bottleneck(64, 64) for _ in range(4)),
            Bottleneck(64, 128),
            *(Bottleneck(128, 128, dilation) for dilation in (1, 2, None, 4, 1, 8, None, 16) * 2),
        )

    def forward(self, images: Tensor) -> Tensor:
        """(B, H, W, 3) uint8 RGB to (B, H / 8, W / 8, 128)."""
        x = normalize(images)
        x = torch.cat([_channels_first(self.stem, x), _max_pool(x)], -1)
        return self.blocks(_channels_first(self.after_stem, x))


def normalize(images: Tensor) -> Tensor:
    """(B, H, W, 3) uint8 RGB as the float32 that ENet was trained on."""
    rows, width = images.flatten(2).float(), images.shape[2]  # much faster than three values at a time
    return (
        rows.div_(255)
        .sub_(rows.new_tensor(MEAN * width))
        .div_(rows.new_tensor(STD * width))
        .view(images.shape)
    )


def _channels_first(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _max_pool(x: Tensor) -> Tensor:
    """The maximum of each 2 x 2 pixels of (B, H, W, C)."""
    x = torch.maximum(x[:, ::2], x[:, 1::2])
    return torch.maximum(x[:, :, ::2], x[:, :, 1::2])


def load_enet(weights: Path | str, device: torch.device | str = "cpu") -> ENet:
    """The published "enet", or the network in a file like its `scannetv2_enet.pth`, on that device."""
    device = known_device(device)
    weights = (
        fetch(named.weights) if (named := published(weights)) and str(weights) == "enet" else Path(weights)
    )
    state = load_tensors(weights)
    with torch.random.fork_rng(devices=[]):  # building a network draws its first weights
        enet = ENet().eval().requires_grad_(False)
    try:
        enet.load_state_dict(dict(_converted(state, enet)))
    except Exception:  # PyTorch raises whatever its parser runs into
        raise InputError(f"{weights}: damaged, or not ENet weights such as scannetv2_enet.pth") from None
    enet.file_xxh3 = xxh3_128_hexdigest(weights.read_bytes())
    return enet.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _converted(state: Mapping[str, Tensor], enet: ENet) -> Iterator[tuple[str, Tensor]]:
    """Our parameters, from the published file's numbered layers."""

    def merged(branch: str, layer: int) -> tuple[Tensor, Tensor]:
        mean, variance, scale, shift = (state[f"{branch}{layer + 1}.{name}"] for name in NORM)
        weight, bias = state[f"{branch}{layer}.weight"], state.get(f"{branch}{layer}.bias")
        return fuse_conv_bn_weights(weight, bias, mean, variance, EPS, scale, shift)

    yield from ((f"stem.{name}", state[f"0.0.{name}"]) for name in ("weight", "bias"))
    yield from ((f"after_stem.0.{name}", state[f"2.{name}"]) for name in NORM)
    yield "after_stem.1.weight", state["3.weight"]
    for index in range(len(enet.blocks)):
        branch = f"{FIRST_BLOCK + index}.0.0."
        split = int(f"{branch}8.weight" in state)  # two convolutions in the middle shift the later numbers
        reduce, middle, expand = (merged(branch, layer) for layer in (0, 3 + split, 6 + split))
        kept = 0.99 if len(expand[1]) == 64 else 0.9  # in evaluation, its dropout multiplies
        parameters = {
            "reduce.weight": reduce[0].permute(0, 2, 3, 1).flatten(1),
            "reduce.bias": reduce[1],
            "middle.0.weight": state[f"{branch}2.weight"],
            **({"middle.1.weight": state[f"{branch}3.weight"]} if split else {}),
            f"middle.{1 + split}.weight": middle[0],
            f"middle.{1 + split}.bias": middle[1],
            f"middle.{2 + split}.weight": state[f"{branch}{5 + split}.weight"],
            "expand.weight": kept * expand[0].flatten(1),
            "expand.bias": kept * expand[1],
            "activation.weight": state[f"{FIRST_BLOCK + index}.2.weight"],
        }
        yield from ((f"blocks.{index}.{name}", value) for name, value in parameters.items())
