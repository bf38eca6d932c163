"""What a network needs from the data."""

from dataclasses import dataclass

from densecap3d.structures.errors import require_positive

MULTIVIEW_CHANNELS = 128


@dataclass(frozen=True)
class Features:
    """The channels that follow xyz in a network's input, in this order.

    Args:
        color: Three channels, (RGB - mean) / 256.
        normal: Three channels, the unit surface normal.
        multiview: 128 channels of ENet image features.
        height: One channel, the height above the floor.
    """

    color: bool = True
    normal: bool = True
    multiview: bool = False
    height: bool = True

    @property
    def names(self) -> str:
        """The input's groups of channels in order, for a message."""
        return ", ".join(["xyz", *(name for name, used in vars(self).items() if used)])

    @property
    def channels(self) -> int:
        """The width of the input, xyz included."""
        return 3 + 3 * self.color + 3 * self.normal + MULTIVIEW_CHANNELS * self.multiview + self.height


@dataclass(frozen=True)
class Grouping:
    """One level of sampling and grouping.

    Args:
        centers: How many points farthest point sampling keeps.
        radius: The radius in metres of the ball around each.
        neighbors: How many points a ball holds at most.
    """

    centers: int
    radius: float
    neighbors: int

    def __post_init__(self) -> None:
        require_positive(self, "centers", "radius", "neighbors")


@dataclass(frozen=True)
class Inputs:
    """The input of one network: point count, channels, and a first grouping that loaders can do ahead.

    A network that does not `need_points` can also read scans that are only boxes.
    """

    points: int
    features: Features
    grouping: Grouping | None = None
    need_points: bool = True
