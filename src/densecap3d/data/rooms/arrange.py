"""Random floor plans."""

from dataclasses import replace
from random import Random
from typing import NamedTuple

from densecap3d.data.rooms.room import COLORS, Item, Room

FEWEST, MOST = 5, 10
GAP = 0.3  # metres between any two items, at least
WALL_GAP = (0.08, 0.2)  # behind an item that stands against a wall
CLEAR_OF_WALL = 0.7  # from every wall that it does not stand against


class Stock(NamedTuple):
    """How one class varies: ranges in metres, how often it is drawn, and where it may stand."""

    width: tuple[float, float]
    depth: tuple[float, float]
    height: tuple[float, float]
    weight: float
    places: tuple[str, ...] = ("wall", "wall", "corner")


ANYWHERE = ("wall", "corner", "middle", "middle")
STOCK = {  # in the order of placing: the hardest to fit come first
    "door": Stock((0.9, 1.15), (0.24, 0.32), (1.8, 2.05), 0, ("wall",)),
    "bed": Stock((1.1, 1.5), (1.8, 2.1), (0.85, 1.1), 1),
    "sofa": Stock((1.5, 2.0), (0.8, 1.0), (0.8, 1.0), 1.2),
    "bathtub": Stock((1.4, 1.75), (0.7, 0.9), (0.5, 0.65), 1),
    "table": Stock((1.0, 1.5), (0.75, 1.0), (0.68, 0.82), 1.5, ANYWHERE),
    "bookshelf": Stock((0.9, 1.3), (0.4, 0.52), (1.4, 1.8), 1.2),
    "cabinet": Stock((0.7, 1.1), (0.55, 0.72), (0.8, 1.15), 1.5),
    "chair": Stock((0.58, 0.74), (0.58, 0.74), (0.9, 1.15), 2.5, ANYWHERE),
}
TWINS = ("chair", "chair", "chair", "cabinet", "cabinet", "table", "bookshelf", "sofa")


def random_room(scene_id: str, rng: Random) -> Room:
    """A room centred on the origin, with one door and, as a rule, look-alikes of one class and colour."""
    items: list[Item] = []
    while len(items) < FEWEST:
        wanted = _shopping_list(rng)
        size = tuple(round(rng.uniform(3.2, 4.2) + 0.16 * len(wanted), 2) for _ in "xy")
        items = []
        for name, color in wanted:
            tries = (_propose(name, color, size, rng) for _ in range(30))
            if fit := next((item for item in tries if all(item.gap(other) >= GAP for other in items)), None):
                items.append(fit)
    rng.shuffle(items)
    return Room(scene_id, (0, 0), size, tuple(replace(item, object_id=k) for k, item in enumerate(items)))


def _shopping_list(rng: Random) -> list[tuple[str, str]]:
    """The names and colours of a room's items, in the order of placing."""
    colors = list(COLORS)
    wanted = [("door", rng.choice(colors))]
    if rng.random() < 0.8:
        wanted += [(rng.choice(TWINS), rng.choice(colors))] * rng.choice((2, 2, 3))
    weights = [stock.weight for stock in STOCK.values()]
    names = rng.choices(list(STOCK), weights, k=rng.randint(FEWEST, MOST) - len(wanted))
    wanted += [(name, rng.choice(colors)) for name in names]
    return sorted(wanted, key=lambda pair: list(STOCK).index(pair[0]))


def _propose(name: str, color: str, room_size: tuple[float, ...], rng: Random) -> Item:
    """An item of random size, clearly in a corner, against one wall or in the middle."""
    stock = STOCK[name]
    width, depth, height = rng.uniform(*stock.width), rng.uniform(*stock.depth), rng.uniform(*stock.height)
    place, facing = rng.choice(stock.places), rng.randrange(4)
    # How far its centre can go sideways and backwards before it touches a wall.
    side, back = (room_size[facing % 2] - width) / 2, (room_size[1 - facing % 2] - depth) / 2
    if place == "corner":
        x = rng.choice((-1, 1)) * (side - rng.uniform(*WALL_GAP))
    else:
        x = rng.uniform(-1, 1) * (side - CLEAR_OF_WALL)
    y = rng.uniform(-1, 1) * (back - CLEAR_OF_WALL) if place == "middle" else rng.uniform(*WALL_GAP) - back
    for _ in range(facing):
        x, y, width, depth = -y, x, depth, width
    return Item(0, name, color, (x, y, height / 2), (width, depth, height), facing)
