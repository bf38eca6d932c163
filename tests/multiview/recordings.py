"""Frames of a made-up room in each layout, and random weights in the published one."""

import io
import struct
import zlib
from itertools import pairwise

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

ROOM = np.array([4.0, 3.0, 2.5])
SCANNET = np.array([[577.87, 0, 319.5, 0], [0, 577.87, 239.5, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
ALIGNMENT = np.array([[0.6, 0.8, 0, -2], [-0.8, 0.6, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]])
LOST = np.full((4, 4), -np.inf)


def wall_points(count=3000, seed=0):
    rng = np.random.default_rng(seed)
    xyz = rng.random((count, 3))
    xyz[np.arange(count), rng.integers(3, size=count)] = rng.integers(2, size=count)
    return (xyz * ROOM).astype(np.float32)


def pose(degrees):
    """A camera off the room's middle, that looks a little down. It walks as it turns."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xz", (-100, degrees), degrees=True).as_matrix()
    matrix[:3, 3] = 1.5 + degrees / 300, 1.2, 1.3
    return matrix.round(6)


def intrinsics(focal, width, height, shift=0):
    return np.array([[focal, 0, (width - 1) / 2 + shift], [0, focal, (height - 1) / 2 - shift], [0, 0, 1]])


def render(matrix, camera=intrinsics(72.23, 80, 60), size=(80, 60)):
    """The PNG of a colour that is 60 times the position, the depth in millimetres, and the pose."""
    pixels = np.dstack([*np.meshgrid(*map(np.arange, size)), np.ones(size[::-1])])
    rays = pixels @ np.linalg.inv(camera).T @ matrix[:3, :3].T + 1e-12
    depth = ((np.where(rays > 0, ROOM, 0) - matrix[:3, 3]) / rays).min(-1)
    color = np.rint(60 * (matrix[:3, 3] + rays * depth[..., None])).astype(np.uint8)
    Image.fromarray(color).save(png := io.BytesIO(), "png")
    return png.getvalue(), np.rint(1000 * depth).astype(np.uint16), matrix


FRAMES = [render(pose(degrees)) for degrees in (0, 30, 180)]


def write_folder(folder, frames=FRAMES, name="{}", cameras=None):
    """`cameras` maps files such as "intrinsic/intrinsic_color" to matrices. Frames count in twenties."""
    for kind in ("color", "depth", "pose", "intrinsic"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for index, (color, depth, matrix) in enumerate(frames):
        stem = name.format(20 * index)
        (folder / f"color/{stem}.png").write_bytes(color)
        Image.fromarray(depth).save(folder / f"depth/{stem}.png")
        np.savetxt(folder / f"pose/{stem}.txt", matrix, "%.6f")
    for file, matrix in (cameras or {}).items():
        np.savetxt(folder / f"{file}.txt", matrix, "%.6f")
    return folder


def write_sens(path, frames=FRAMES, camera=SCANNET, codecs=(1, 1), units=1000):
    path.parent.mkdir(parents=True, exist_ok=True)
    sizes = *Image.open(io.BytesIO(frames[0][0])).size, *frames[0][1].shape[::-1]
    with path.open("wb") as file:
        file.write(struct.pack("<IQ", 4, 6) + b"sensor" + np.array([camera, np.eye(4)] * 2, "<f4").tobytes())
        file.write(struct.pack("<2i4IfQ", *codecs, *sizes, units, len(frames)))
        for color, depth, matrix in frames:
            color = color if codecs[0] else Image.open(io.BytesIO(color)).tobytes()
            depth = (depth * (units // 1000)).astype("<u2").tobytes()
            depth = zlib.compress(depth) if codecs[1] else depth
            file.write(matrix.astype("<f4").tobytes() + struct.pack("<4Q", 0, 0, len(color), len(depth)))
            file.write(color + depth)
        file.write(bytes(8))  # no IMU records
    return path


def write_arrays(folder, name, seed=0):
    """The points of `scannet_data`. Gives the path of the aligned ones."""
    folder.mkdir(exist_ok=True)
    xyz = wall_points(seed=seed)
    aligned = xyz @ ALIGNMENT[:3, :3].T + ALIGNMENT[:3, 3]
    for ending, points in (("vert", xyz), ("aligned_vert", aligned)):
        np.save(path := folder / f"{name}_{ending}.npy", np.c_[points, np.rint(60 * xyz)].astype(np.float32))
    return path


def published_weights(seed=0):
    """A state dict with the keys and shapes of scannetv2_enet.pth."""
    generator, tensors = torch.Generator().manual_seed(seed), {}

    def add(layer, **shapes):
        for name, shape in shapes.items():
            values = torch.randn(shape, generator=generator)
            tensors[f"{layer}.{name}"] = values / (values[0].numel() ** 0.5 if values.ndim > 1 else 4)

    def norm(layer, width):
        add(layer, weight=width, bias=width, running_mean=width)
        tensors[f"{layer}.running_var"] = 0.1 + torch.rand(width, generator=generator)

    add("0.0", weight=(13, 3, 3, 3), bias=13), norm("2", 16), add("3", weight=16)
    widths = [16] + [64] * 5 + [128] * 17
    for block, (inputs, outputs) in enumerate(pairwise(widths), 4):
        layers, inner, side = (
            (f"{block}.0.0.{layer}" for layer in range(9)),
            outputs // 4,
            1 + (inputs < outputs),
        )
        add(next(layers), weight=(inner, inputs, side, side)), norm(next(layers), inner)
        add(next(layers), weight=inner)
        if split := block in (12, 16, 20, 24):
            add(next(layers), weight=(inner, inner, 1, 5))
        add(next(layers), weight=(inner, inner, *((5, 1) if split else (3, 3))), bias=inner)
        norm(next(layers), inner), add(next(layers), weight=inner)
        add(next(layers), weight=(outputs, inner, 1, 1)), norm(next(layers), outputs)
        add(f"{block}.2", weight=outputs)
    add("26.0", weight=(41, 128, 1, 1))
    return tensors


def write_weights(path, seed=0):
    torch.save(published_weights(seed), path)
    return path
