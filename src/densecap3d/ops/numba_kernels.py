"""The CPU kernels. Each fills its first argument for one scene.

They share one file, because numba's cache does not notice a change to a callee in another. Distances are
float32 without fast-math, so that every back end rounds alike.
"""

import numpy as np
from numpy import ndarray

from densecap3d.ops.jit import kernel

BUCKET = 128
"""How many neighbouring points are skipped or scanned together."""

ZERO, INF = np.float32(0), np.float32(np.inf)
NO_ROW = np.int32(2**31 - 1)

STRIDE_Y, STRIDE_Z, MIN_SLOTS = 19349663, 83492791, 1024
"""The hash of a cell is x + STRIDE_Y y + STRIDE_Z z. Any 3 x 3 x 3 cells differ in it modulo MIN_SLOTS."""
AROUND = np.array(
    [x + STRIDE_Y * y + STRIDE_Z * z for z in (-1, 0, 1) for y in (-1, 0, 1) for x in (-1, 0, 1)]
)


@kernel
def _squared(x: float, y: float, z: float) -> float:
    return x * x + y * y + z * z


@kernel
def _clip(value: float, low: float, high: float) -> float:
    """NaN becomes `low`, so that the result is always safe to index with."""
    value = value if value > low else low
    return value if value < high else high


@kernel
def _spatial_order(xyz: ndarray) -> ndarray:
    """The rows, counting-sorted along a Z-order curve. A poor order costs time but changes no result."""
    n = len(xyz)
    bits = 2
    while 8**bits < n // 2 and bits < 6:
        bits += 1
    side = 1 << bits
    spread = np.zeros(side, np.int32)  # the bits of a cell's number, three places apart
    for cell in range(1, side):
        spread[cell] = spread[cell >> 1] << 3 | cell & 1
    low, extent = np.zeros(3, np.float32), ZERO
    for axis in range(3):
        a, b = INF, -INF
        for row in range(0, n, 1 + n // 256):
            a, b = min(a, xyz[row, axis]), max(b, xyz[row, axis])
        low[axis], extent = a, max(extent, b - a)
    scale, top = np.float32(side) / extent, np.float32(side - 1)
    codes, starts = np.empty(n, np.int32), np.zeros(side**3 + 1, np.int32)
    for row in range(n):
        code = 0
        for axis in range(3):
            code |= spread[int(_clip((xyz[row, axis] - low[axis]) * scale, ZERO, top))] << axis
        codes[row] = code
        starts[code + 1] += 1
    for code in range(side**3):
        starts[code + 1] += starts[code]
    order = np.empty(n, np.int32)
    for row in range(n):
        order[starts[codes[row]]] = row
        starts[codes[row]] += 1
    return order


@kernel
def farthest_point_sample(picks: ndarray, xyz: ndarray) -> None:
    """Exact sampling into zeroed `picks`.

    A pick updates only the buckets whose bounding box is nearer to it than their farthest point is to the
    earlier picks. Rounding is monotonic, so that test holds in float32 too. Padding and points that are not
    finite start at distance 0.
    """
    order = _spatial_order(xyz)
    buckets = -(-len(xyz) // BUCKET)
    points = np.zeros((buckets, 3, BUCKET), np.float32)
    rows = np.zeros((buckets, BUCKET), np.int32)
    nearest = np.zeros((buckets, BUCKET), np.float32)
    low, high = np.full((3, buckets), INF), np.full((3, buckets), -INF)
    for place, row in enumerate(order):
        b, i = divmod(place, BUCKET)
        if np.isfinite(xyz[row, 0]) and np.isfinite(xyz[row, 1]) and np.isfinite(xyz[row, 2]):
            rows[b, i], nearest[b, i] = row, INF
            for axis in range(3):
                value = points[b, axis, i] = xyz[row, axis]
                low[axis, b], high[axis, b] = min(low[axis, b], value), max(high[axis, b], value)
    farthest, gap = np.zeros(buckets, np.float32), np.empty(buckets, np.float32)
    for b in range(buckets):
        farthest[b] = INF if low[0, b] < INF else ZERO
    # Floats >= 0 sort like their bits, and only the maximum of integers is vectorised.
    nearest_bits, farthest_bits = nearest.view(np.int32), farthest.view(np.int32)

    for step in range(1, len(picks)):
        x, y, z = xyz[picks[step - 1], 0], xyz[picks[step - 1], 1], xyz[picks[step - 1], 2]
        for b in range(buckets):
            gap[b] = _squared(
                _clip(x, low[0, b], high[0, b]) - x,
                _clip(y, low[1, b], high[1, b]) - y,
                _clip(z, low[2, b], high[2, b]) - z,
            )
        for b in range(buckets):
            if gap[b] < farthest[b]:
                for i in range(BUCKET):
                    distance = _squared(points[b, 0, i] - x, points[b, 1, i] - y, points[b, 2, i] - z)
                    nearest[b, i] = distance if distance < nearest[b, i] else nearest[b, i]
                best = np.int32(0)
                for i in range(BUCKET):
                    best = max(best, nearest_bits[b, i])
                farthest_bits[b] = best
        best = np.int32(0)
        for b in range(buckets):
            best = max(best, farthest_bits[b])
        if best == 0:  # every point is taken
            return
        pick = NO_ROW
        for b in range(buckets):
            if farthest_bits[b] == best:
                for i in range(BUCKET):
                    pick = min(pick, rows[b, i] if nearest_bits[b, i] == best else NO_ROW)
        picks[step] = pick


@kernel
def _cell_hashes(xyz: ndarray, scale: float) -> ndarray:
    """Cells are found in float64 and hashed, so the extent of a cloud costs neither precision nor memory."""
    hashes = np.empty(len(xyz), np.int64)
    for row in range(len(xyz)):
        x = int(_clip(xyz[row, 0] * scale + 2.0**30, 0.0, 2.0**31))
        y = int(_clip(xyz[row, 1] * scale + 2.0**30, 0.0, 2.0**31))
        z = int(_clip(xyz[row, 2] * scale + 2.0**30, 0.0, 2.0**31))
        hashes[row] = x + STRIDE_Y * y + STRIDE_Z * z
    return hashes


@kernel
def ball_query(rows: ndarray, xyz: ndarray, centers: ndarray, squared_radius: float) -> None:
    """Each centre is listed in the 27 cells around it, and the points look up their cell in row order.

    So hits arrive sorted, and a full ball drops out of the lists, which keeps large radii cheap.
    """
    count = rows.shape[1]
    scale = 1 / (1.001 * np.sqrt(squared_radius) + 1e-12)  # cells exceed the radius and its rounding
    slots = MIN_SLOTS
    while slots < 16 * len(centers):
        slots *= 2
    homes = _cell_hashes(centers, scale)
    starts = np.zeros(slots + 1, np.int32)
    for home in homes:
        for offset in AROUND:
            starts[((home + offset) & (slots - 1)) + 1] += 1
    for slot in range(slots):
        starts[slot + 1] += starts[slot]
    ends, listed = starts.copy(), np.empty(starts[slots], np.int32)
    for center, home in enumerate(homes):
        for offset in AROUND:
            slot = (home + offset) & (slots - 1)
            listed[ends[slot]] = center
            ends[slot] += 1

    found = np.zeros(len(centers), np.int32)
    for row, home in enumerate(_cell_hashes(xyz, scale)):
        x, y, z = xyz[row, 0], xyz[row, 1], xyz[row, 2]
        slot = home & (slots - 1)
        end = starts[slot]
        for entry in range(starts[slot], ends[slot]):
            center = listed[entry]
            if found[center] < count:
                rows[center, found[center]] = row  # overwritten after a miss: cheaper than a branch
                distance = _squared(x - centers[center, 0], y - centers[center, 1], z - centers[center, 2])
                found[center] += distance < squared_radius
                listed[end] = center
                end += 1
        ends[slot] = end
    for center in range(len(centers)):
        first = rows[center, 0] if found[center] else 0
        for spare in range(found[center], count):
            rows[center, spare] = first


@kernel
def holds_points(holds: ndarray, xyz: ndarray, low: ndarray, high: ndarray, count: int) -> None:
    """Count block by block, and stop as soon as a box has enough."""
    xs, ys, zs = xyz[:, 0].copy(), xyz[:, 1].copy(), xyz[:, 2].copy()
    for box in range(len(low)):
        (x0, y0, z0), (x1, y1, z1) = low[box], high[box]
        inside = 0
        for start in range(0, len(xyz), 1024):
            x, y, z = xs[start : start + 1024], ys[start : start + 1024], zs[start : start + 1024]
            for i in range(len(x)):
                inside += (
                    (x0 <= x[i]) & (x[i] <= x1) & (y0 <= y[i]) & (y[i] <= y1) & (z0 <= z[i]) & (z[i] <= z1)
                )
            if inside >= count:
                break
        holds[box] = inside >= count


@kernel
def survivors(alive: ndarray, beats: ndarray) -> None:
    """Greedy suppression in row order."""
    for winner in range(len(alive)):
        if alive[winner]:
            for other in range(len(alive)):
                alive[other] &= not beats[winner, other]
