"""The elements of a PLY file as arrays.

No library without the GPL reads all of: any property, any element, doubles, and faces of mixed sizes.
"""

import re
import struct
from array import array
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from densecap3d.formats.limits import MAX_SCAN_BYTES, MAX_SCAN_POINTS, check_count, check_size
from densecap3d.structures.errors import InputError

MAX_HEADER_BYTES = 2**16
HEADER_END = re.compile(rb"(?i)([\r\n])[ \t]*+end_header[ \t]*+(?:\1|\r?\n)")
"""The last line of a header. It ends in a bare carriage return only if the line before it does."""
OLD_TYPES = {"char": "i1", "uchar": "u1", "int": "i4", "uint": "u4", "float": "f4"}
"""The names that mean another type, or none, to NumPy. It knows the rest, such as `short` and `float32`."""


class Lists(NamedTuple):
    """A list property: R lists, end to end."""

    sizes: np.ndarray  # (R,)
    values: np.ndarray  # (sum of sizes,)


Element = dict[str, Any]
"""The (R,) array or the `Lists` of each property, by its name in lower case."""


class Ply(NamedTuple):
    """What a PLY file holds."""

    header: str
    vertex: Element
    face: Element
    polygons: Lists  # the vertices of each face


class _Property(NamedTuple):
    name: str
    declared: np.dtype
    stored: np.dtype
    size: np.dtype | None  # the type of a list's length


def parse_ply(path: Path) -> Ply:
    """The vertices and faces of a text or binary file. Other elements, such as PCL's camera, are skipped."""
    check_size(path, MAX_SCAN_BYTES)
    with path.open("rb") as file:
        head = file.read(MAX_HEADER_BYTES)
        end = HEADER_END.search(head)
        if not end or not re.match(rb"(?is).{0,3}ply\s", head):
            raise InputError(f"{path}: not a PLY file, or cut short")
        header = b"\n".join(head[: end.start()].splitlines()).decode(errors="replace")
        vertices = re.search(r"(?m)^[ \t]*element\s+vertex\s+0*([1-9]\d{0,30})", header)
        if not vertices:
            raise InputError(f"{path}: holds no vertices")
        check_count(path, int(vertices[1]), MAX_SCAN_POINTS, "vertices")
        file.seek(end.end())
        data = file.read()
    try:
        with np.errstate(all="ignore"):
            elements = _read_elements(header, data)
        face = elements.get("face", {})
        polygons = Lists(np.empty(0, int), np.empty(0, int))
        if face:
            polygons = Lists(*face.get("vertex_indices") or face["vertex_index"])
        return Ply(header, elements["vertex"], face, polygons)
    except (ValueError, TypeError, LookupError, OverflowError, struct.error) as error:
        raise InputError(f"{path}: cut short or damaged ({error!s:.200})") from None


def _read_elements(header: str, data: bytes) -> dict[str, Element]:
    order = None
    declared: list[tuple[str, int, list[_Property]]] = []
    properties: list[_Property] = []
    for line in header.lower().split("\n"):
        match line.split():
            case ["format", encoding, _]:
                order = {"ascii": None, "binary_little_endian": "<", "binary_big_endian": ">"}[encoding]
            case ["element", name, rows] if rows.isdigit():
                declared.append((name, int(rows), properties := []))
            case ["property", "list", size, kind, name]:
                properties.append(_Property(name, _type(kind, "="), _type(kind, order), _type(size, order)))
            case ["property", kind, name, *_]:
                properties.append(_Property(name, _type(kind, "="), _type(kind, order), None))
    if order is None:  # from here on, text is a binary file in which every number is a double
        data = np.fromstring(data, sep=" ").tobytes()
    elements, at = {}, 0
    for name, count, properties in declared:
        if count and properties:
            if at + count * sum((one.size or one.stored).itemsize for one in properties) > len(data):
                raise ValueError(f"fewer {name} rows than its header says")
            arguments = data, at, count, properties
            elements[name], at = _read_even_rows(*arguments) or _read_ragged_rows(*arguments)
    if at < len(data) and (order is None or data[at:].strip(b"\0\t\n\r ")):
        raise ValueError("more data than its header says")
    return elements


def _type(name: str, order: str | None) -> np.dtype:
    if not re.fullmatch(r"u?(char|short|int(8|16|32|64)?)|float(32|64)?|double", name):
        raise ValueError(f"unknown type {name!r}")
    return np.dtype(order + np.dtype(OLD_TYPES.get(name, name)).str[1:] if order else np.float64)


def _read_even_rows(
    data: bytes, at: int, count: int, properties: list[_Property]
) -> tuple[Element, int] | None:
    """An element and where it ends, if each list has the same length in all rows."""
    starts, end = _walk(data, at, 1, properties)
    step = end - at
    if at + count * step > len(data):
        return None
    element: Element = {}
    for (name, declared, stored, size), start in zip(properties, starts[0], strict=True):
        if size is None:
            element[name] = np.ndarray(count, stored, data, start, (step,)).astype(declared, copy=False)
            continue
        sizes = np.ndarray(count, size, data, start, (step,)).astype(np.intp)
        if (sizes != sizes[0]).any():
            return None
        values = np.ndarray((count, sizes[0]), stored, data, start + size.itemsize, (step, stored.itemsize))
        element[name] = Lists(sizes, values.astype(declared).ravel())
    return element, at + count * step


def _read_ragged_rows(data: bytes, at: int, count: int, properties: list[_Property]) -> tuple[Element, int]:
    """Any element, and where it ends."""

    def numbers(kind: np.dtype, places: np.ndarray) -> np.ndarray:
        return np.ndarray(len(data) - kind.itemsize + 1, kind, data, 0, (1,))[places]

    starts, end = _walk(data, at, count, properties)
    element: Element = {}
    for (name, declared, stored, size), start in zip(properties, starts.T, strict=True):
        if size is None:
            element[name] = numbers(stored, start).astype(declared)
        else:
            sizes = numbers(size, start).astype(np.intp)
            places = (start + size.itemsize).repeat(sizes) + ranges(sizes) * stored.itemsize
            element[name] = Lists(sizes, numbers(stored, places).astype(declared))
    return element, end


def _walk(data: bytes, at: int, count: int, properties: list[_Property]) -> tuple[np.ndarray, int]:
    """(count, properties) the byte at which each value or list starts, and the end of the last row."""
    steps = [
        (one.stored.itemsize, one.size and struct.Struct(one.size.byteorder.strip("|") + one.size.char))
        for one in properties
    ]
    starts = array("q")
    for _ in range(count):
        for width, size in steps:
            starts.append(at)
            at += size.size + width * abs(int(size.unpack_from(data, at)[0])) if size else width
    if at > len(data):
        raise ValueError("a list runs past the end")
    return np.reshape(starts, (count, -1)), at


def ranges(sizes: np.ndarray) -> np.ndarray:
    """`arange(size)` for each size, end to end."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
