"""Posed RGB-D frames: in folders, as ScanNet's tools export them, or in a `.sens` file."""

import io
import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from densecap3d.formats.limits import check_count
from densecap3d.formats.textfiles import read_text
from densecap3d.structures.errors import InputError

MAX_PIXELS = 64_000_000
IMAGES = (".jpg", ".jpeg", ".png")
SENS_HEADER, SENS_FRAME = struct.Struct("<256s2i4IfQ"), struct.Struct("<64s4Q")
RAW, PNG, JPEG, ZLIB = 0, 1, 2, 1

Images = tuple[Image.Image, np.ndarray]
"""An RGB image, and (H, W) integer depths along the camera's axis, with 0 for no reading."""


class Frame(NamedTuple):
    """One frame. Its images stay on the disk until they are asked for."""

    name: str
    pose: np.ndarray  # (4, 4) camera to world, with x right, y down and z forward; not finite if lost
    size: int  # the bytes of its images
    decode: Callable[[], Images]


@dataclass(frozen=True)
class Recording:
    """The frames of one scan, in their order, and what is known of the camera."""

    path: Path
    frames: list[Frame]
    intrinsics: dict[str, np.ndarray]  # of "color" and "depth", as far as given
    extrinsics: list[np.ndarray]
    depth_units: float = 1000  # in a metre

    def read(self, frame: Frame) -> Images:
        """The images of a frame."""
        try:
            return frame.decode()
        except (OSError, ValueError, SyntaxError, zlib.error, Image.DecompressionBombError) as error:
            raise InputError(f"{self.path}: frame {frame.name} is cut short or damaged ({error})") from None


def find_recording(root: Path, name: str) -> Path | None:
    """The folder or `.sens` file of one scan's frames, among those of many scans."""
    for folder in (root / name, root / "scans" / name, root / "scans_test" / name):
        if (folder / "color").is_dir():
            return folder
        if (file := folder / f"{name}.sens").is_file():
            return file
    return file if (file := root / f"{name}.sens").is_file() else None


def read_recording(path: Path) -> Recording:
    """The poses and the camera in a `.sens` file, or in a folder with `color`, `depth` and `pose`."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    recording = _read_folder(path) if path.is_dir() else _read_sens(path)
    if not recording.frames:
        raise InputError(
            f"{path}: holds no frames. Expected color/N.jpg, depth/N.png and pose/N.txt, or a .sens"
        )
    return recording


def _read_folder(folder: Path) -> Recording:
    def files(kind: str, endings: tuple[str, ...]) -> dict[str, Path]:
        return {file.stem: file for file in folder.glob(f"{kind}/[!.]*") if file.suffix.lower() in endings}

    def matrices(*names: str) -> list[np.ndarray]:
        paths = (place / f"{name}.txt" for name in names for place in (folder / "intrinsic", folder))
        return [_read_matrix(path, (3, 4)) for path in paths if path.exists()]

    found = {
        "color": files("color", IMAGES),
        "depth": files("depth", (".png",)),
        "pose": files("pose", (".txt",)),
    }
    frames = []
    for name in sorted({*found["color"], *found["depth"]}, key=_by_number):
        if lacking := [kind for kind, paths in found.items() if name not in paths]:
            raise InputError(f"{folder}: frame {name} has no file in {lacking[0]}/")
        color, depth, pose = (paths[name] for paths in found.values())
        size = color.stat().st_size + depth.stat().st_size
        frames.append(Frame(name, _read_matrix(pose, (4,)), size, partial(_decode_files, color, depth)))
    intrinsics = {
        "color": matrices("intrinsic_color", "intrinsics_color", "intrinsic", "intrinsics"),
        "depth": matrices("intrinsic_depth", "intrinsics_depth"),
    }
    given = {kind: found[0] for kind, found in intrinsics.items() if found}
    return Recording(folder, frames, given, matrices("extrinsic_color", "extrinsic_depth"))


def _by_number(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _read_matrix(path: Path, sides: tuple[int, ...]) -> np.ndarray:
    text = re.sub(r"1\.#\w+", "inf", read_text(path))  # how Windows prints a lost pose
    try:
        values = np.array(text.replace(",", " ").split(), float)
        return values.reshape(next(side for side in sides if side * side == len(values)), -1)
    except (ValueError, StopIteration):
        raise InputError(f"{path}: not a matrix of four lines of four numbers") from None


def _decode_files(color: Path, depth: Path) -> Images:
    with Image.open(depth) as image:
        if not image.mode.startswith("I"):
            raise ValueError("its depth is not a 16-bit PNG of millimetres")
        return _decode_color(color.read_bytes()), np.asarray(image)


def _decode_color(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=("JPEG", "PNG")).convert("RGB")


def _read_sens(path: Path) -> Recording:
    def matrices(data: bytes) -> np.ndarray:
        return np.frombuffer(data, "<f4").reshape(-1, 4, 4).astype(float)

    def decode(start: int, color_size: int, depth_size: int) -> Images:
        with path.open("rb") as file:
            file.seek(start)
            color, depth = file.read(color_size), file.read(depth_size)
        if depth_codec == ZLIB:
            depth = zlib.decompressobj().decompress(depth, 2 * depth_width * depth_height + 1)
        image = Image.frombytes("RGB", (width, height), color) if color_codec == RAW else _decode_color(color)
        return image, np.frombuffer(depth, "<u2").reshape(depth_height, depth_width)

    end, frames = path.stat().st_size, []
    with path.open("rb") as file:
        version, name_size = struct.unpack("<IQ", file.read(12).ljust(12))
        if version != 4 or 12 + name_size + SENS_HEADER.size > end:
            raise InputError(f"{path}: not a .sens file of version 4")
        file.seek(12 + name_size)
        cameras, color_codec, depth_codec, *sizes, units, count = SENS_HEADER.unpack(
            file.read(SENS_HEADER.size)
        )
        width, height, depth_width, depth_height = sizes
        check_count(path, max(width * height, depth_width * depth_height), MAX_PIXELS, "pixels an image")
        if (
            color_codec not in (RAW, PNG, JPEG)
            or depth_codec not in (RAW, ZLIB)
            or not (all(sizes) and units > 0)
        ):
            raise InputError(f"{path}: only raw, PNG or JPEG colour with raw or zlib depth is read")
        for number in range(count):
            pose, _, _, *lengths = SENS_FRAME.unpack(file.read(SENS_FRAME.size).ljust(SENS_FRAME.size))
            if (start := file.tell()) + sum(lengths) > end:
                raise InputError(f"{path}: cut short at frame {number:,} of {count:,}")
            frames.append(
                Frame(str(number), matrices(pose)[0], sum(lengths), partial(decode, start, *lengths))
            )
            file.seek(start + sum(lengths))
    color, color_extrinsic, depth, depth_extrinsic = matrices(cameras)
    given = {kind: matrix for kind, matrix in (("color", color), ("depth", depth)) if matrix[0, 2]}
    return Recording(path, frames, given, [color_extrinsic, depth_extrinsic], units)
