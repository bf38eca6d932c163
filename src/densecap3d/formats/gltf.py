"""glTF 2 scenes, in the colours that a viewer shows.

trimesh drops what those depend on: texture transforms, the choice of coordinates, and linear factors.
"""

import json
import struct
from base64 import b64decode
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from densecap3d.formats.columns import Points
from densecap3d.formats.limits import MAX_SCAN_POINTS, check_count
from densecap3d.formats.surfaces import Part, SideFiles, fans, from_linear, surface_points
from densecap3d.structures.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

Json = dict[str, Any]

COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
POINTS, TRIANGLES, STRIP, FAN = 0, 4, 5, 6
TRANSFORM, WEBP = "KHR_texture_transform", "EXT_texture_webp"
HARMLESS = (TRANSFORM, WEBP, "KHR_mesh_quantization", "KHR_materials_", "KHR_lights_")
"""How the extensions start that are read, or that change neither shapes nor base colours."""


def read_gltf(path: Path) -> Points:
    """Every mesh and cloud of a .glb or .gltf file's scene, where its nodes put it."""
    file = _File(path)
    for name in file.json.get("extensionsRequired", ()):
        if not name.startswith(HARMLESS):
            raise InputError(f"{path}: needs the extension {name}; export it without compression of any kind")
    placed = [
        (matrix, primitive)
        for matrix, node in _nodes(file.json)
        if "mesh" in node
        for primitive in file.json["meshes"][node["mesh"]]["primitives"]
        if primitive.get("mode", TRIANGLES) in (POINTS, TRIANGLES, STRIP, FAN)
    ]
    accessors = file.json.get("accessors", [])
    vertices = sum(accessors[one["attributes"]["POSITION"]]["count"] for _, one in placed)
    check_count(path, vertices, MAX_SCAN_POINTS, "vertices")
    corners = sum(accessors[one["indices"]]["count"] for _, one in placed if "indices" in one)
    check_count(path, corners // 3, 3 * MAX_SCAN_POINTS, "faces")
    parts = [_part(file, primitive).trimmed().moved(matrix) for matrix, primitive in placed]
    return surface_points(parts, file.beside)._replace(up=np.array([0.0, 1.0, 0.0]))


class _File:
    """The JSON, and the arrays and images that it points to."""

    def __init__(self, path: Path) -> None:
        self.beside = SideFiles(path)
        text, self.chunk = path.read_bytes(), memoryview(b"")
        if text.startswith(b"glTF"):
            end = 20 + struct.unpack_from("<I", text, 12)[0]
            text, self.chunk = text[20:end], memoryview(text)[end + 8 :]
        self.json: Json = json.loads(text)
        self.buffer, self.image = cache(self._buffer), cache(self._image)

    def array(self, index: int, fractions: bool = False) -> np.ndarray:
        """(count, width) the values of an accessor. Integers that stand for `fractions` are divided."""
        accessor = self.json["accessors"][index]
        if "sparse" in accessor:
            raise InputError(f"{self.beside.path}: has sparse arrays; export it again from Blender")
        kind, width = np.dtype(COMPONENTS[accessor["componentType"]]), WIDTHS[accessor["type"]]
        step = max(
            self.json["bufferViews"][accessor["bufferView"]].get("byteStride", 0), width * kind.itemsize
        )
        data, start = self._view(accessor["bufferView"]), accessor.get("byteOffset", 0)
        values = np.ndarray((accessor["count"], width), kind, data, start, (step, kind.itemsize))
        divided = kind.kind != "f" and accessor.get("normalized", fractions)
        return values / np.iinfo(kind).max if divided else values

    def _view(self, index: int) -> memoryview:
        view = self.json["bufferViews"][index]
        data = self.buffer(view["buffer"])[view.get("byteOffset", 0) :][: view["byteLength"]]
        if len(data) < max(view["byteLength"], 1):
            raise ValueError("a buffer is too short")
        return data

    def _buffer(self, index: int) -> memoryview:
        if (uri := self.json["buffers"][index].get("uri")) is None:
            return self.chunk
        return memoryview(_embedded(uri) or self.beside.read(uri))

    def _image(self, index: int) -> "Image | None":
        image = self.json["images"][index]
        data = _embedded(image["uri"]) if "uri" in image else bytes(self._view(image["bufferView"]))
        return self.beside.texture(f"image {index}" if data else image["uri"], data)


def _embedded(uri: str) -> bytes | None:
    return b64decode(uri.partition(",")[2]) if uri.startswith("data:") else None


def _nodes(content: Json) -> Iterator[tuple[np.ndarray, Json]]:
    """Each node of the scene, and the (4, 4) transform from it to the world."""
    from scipy.spatial.transform import Rotation

    roots = content["scenes"][content.get("scene", 0)].get("nodes", ())
    queue, seen = [(np.eye(4), index) for index in roots], set()
    for parent, index in queue:
        if index in seen:
            raise ValueError("a node has two parents")
        seen.add(index)
        node, local = content["nodes"][index], np.eye(4)
        local[:3, :3] = Rotation.from_quat(node.get("rotation", (0, 0, 0, 1))).as_matrix() * node.get(
            "scale", 1
        )
        local[:3, 3] = node.get("translation", 0)
        matrix = parent @ (np.reshape(node["matrix"], (4, 4)).T if "matrix" in node else local)
        queue += [(matrix, child) for child in node.get("children", ())]
        yield matrix, node


def _part(file: _File, primitive: Json) -> Part:
    """A primitive's base colour is the product of a factor, its vertex colours and a texture, as light."""

    def attribute(name: str) -> np.ndarray | None:
        index = primitive["attributes"].get(name)
        return None if index is None else file.array(index, fractions=name == "COLOR_0")

    xyz, colors = file.array(primitive["attributes"]["POSITION"]), attribute("COLOR_0")
    order = file.array(primitive["indices"]).ravel() if "indices" in primitive else np.arange(len(xyz))
    faces = _triangles(order, primitive.get("mode", TRIANGLES))
    factor, mapping = _base_color(
        file.json["materials"][primitive["material"]] if "material" in primitive else {}
    )
    rgb = texture = uv = None
    if colors is not None:
        rgb = from_linear(colors[:, :3] * factor)
    elif "material" in primitive:
        rgb = np.tile(from_linear(factor[None]), (len(xyz), 1))
    if mapping is not None:
        transform = mapping.get("extensions", {}).get(TRANSFORM, {})
        coordinates = attribute(f"TEXCOORD_{transform.get('texCoord', mapping.get('texCoord', 0))}")
        if coordinates is not None:
            source = file.json["textures"][mapping["index"]]
            texture = file.image(source.get("extensions", {}).get(WEBP, source)["source"])
            uv = _transformed(coordinates, transform)[faces]
    return Part(xyz, faces, rgb, attribute("NORMAL"), texture, uv, painted=colors is not None)


def _triangles(order: np.ndarray, mode: int) -> np.ndarray:
    if mode in (POINTS, TRIANGLES):
        return order[: 0 if mode == POINTS else None].reshape(-1, 3)
    if mode == FAN:
        return order[fans(np.array([len(order)]))[0]]
    first = np.arange(len(order) - 2)
    return order[np.column_stack([first, first + 1 + first % 2, first + 2 - first % 2])]


def _base_color(material: Json) -> tuple[np.ndarray, Json | None]:
    """A material's (3,) linear factor, and which texture it takes and how."""
    older = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness")
    model, key = (older, "diffuse") if older else (material.get("pbrMetallicRoughness", {}), "baseColor")
    return np.array(model.get(key + "Factor", (1, 1, 1))[:3], float), model.get(key + "Texture")


def _transformed(uv: np.ndarray, transform: Json) -> np.ndarray:
    """Scaled, turned and moved coordinates, counted from the image's bottom and not its top."""
    cos, sin = np.cos(transform.get("rotation", 0)), np.sin(transform.get("rotation", 0))
    uv = (uv * transform.get("scale", 1.0)) @ np.array([[cos, -sin], [sin, cos]]) + transform.get("offset", 0)
    return uv * (1, -1) + (0, 1)
