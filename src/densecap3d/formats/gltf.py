"""glTF 2 scenes, in the colours that a viewer shows.

trimesh drops what those depend on: texture transforms, the choice of coordinates, and linear factors.
"""

import json
import struct
from base64 import b64decode
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from densecap3d.formats.columns import Points, to_rgb
from densecap3d.formats.limits import MAX_SCAN_POINTS, check_count
from densecap3d.formats.side_files import SideFiles, Texture
from densecap3d.formats.surfaces import Part, Wrap, fans, from_linear, surface_points, to_linear
from densecap3d.structures.errors import InputError

Json = dict[str, Any]

COMPONENTS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
POINTS, TRIANGLES, STRIP, FAN = 0, 4, 5, 6
TRANSFORM, WEBP = "KHR_texture_transform", "EXT_texture_webp"
HARMLESS = (TRANSFORM, WEBP, "KHR_mesh_quantization", "KHR_materials_", "KHR_lights_")
"""How the extensions start that are read, or that change neither shapes nor base colours."""
INSTANCING = "EXT_mesh_gpu_instancing"
WRAPS: dict[int, Wrap] = {10497: "repeat", 33071: "clamp", 33648: "mirror"}
SRGB_GENERATOR = "mikedh/trimesh"
"""It stores vertex colours as they are seen, where the format asks for their light."""

FREE_ELEMENTS, ELEMENTS_PER_BYTE = 3_000_000, 4
"""A scene may repeat its meshes up to so many vertices and faces, and so many more for each byte it has."""
ELEMENTS_PER_PRIMITIVE = 500
"""Placing a primitive takes as long as so many more."""


def read_gltf(path: Path) -> Points:
    """Every mesh and cloud of a .glb or .gltf file's scene, where its nodes put it."""
    file = _File(path)
    for name in file.json.get("extensionsRequired", ()):
        if not name.startswith((*HARMLESS, INSTANCING)):
            raise InputError(f"{path}: needs the extension {name}; export it without compression of any kind")
    placed = [(matrix, node) for matrix, node in _nodes(file.json) if "mesh" in node]
    if any(INSTANCING in node.get("extensions", ()) for _, node in placed):
        raise InputError(f"{path}: repeats meshes by {INSTANCING}; export it again without GPU instances")

    copies = Counter(node["mesh"] for _, node in placed)
    primitives = {mesh: list(filter(_is_read, file.json["meshes"][mesh]["primitives"])) for mesh in copies}
    _check_scene_size(file, [(one, copies[mesh]) for mesh in copies for one in primitives[mesh]])
    meshes = {mesh: [_part(file, one).trimmed() for one in primitives[mesh]] for mesh in copies}
    parts = [part.moved(matrix) for matrix, node in placed for part in meshes[node["mesh"]]]
    return surface_points(parts, file.beside)._replace(up=np.array([0.0, 1.0, 0.0]))


def _is_read(primitive: Json) -> bool:
    """Lines are not, and a viewer too skips a primitive without positions."""
    is_lines = primitive.get("mode", TRIANGLES) not in (POINTS, TRIANGLES, STRIP, FAN)
    return not is_lines and "POSITION" in primitive["attributes"]


def _check_scene_size(file: "_File", primitives: list[tuple[Json, int]]) -> None:
    """Refuse a scene that is too large once each of these primitives stands in it so many times."""
    path, accessors = file.beside.path, file.json.get("accessors", [])
    vertices = faces = placements = 0
    for primitive, copies in primitives:
        positions = primitive["attributes"]["POSITION"]
        corners = abs(accessors[primitive.get("indices", positions)]["count"])
        mode = primitive.get("mode", TRIANGLES)
        vertices += copies * abs(accessors[positions]["count"])
        faces += copies * {POINTS: 0, TRIANGLES: corners // 3}.get(mode, corners)
        placements += copies
    check_count(path, vertices, MAX_SCAN_POINTS, "vertices")
    check_count(path, faces, 3 * MAX_SCAN_POINTS, "faces")

    for primitive, _ in primitives:
        file.stored(primitive["attributes"]["POSITION"])  # reads its buffer, whose length counts
    limit = FREE_ELEMENTS + ELEMENTS_PER_BYTE * file.beside.total_bytes
    if vertices + faces + ELEMENTS_PER_PRIMITIVE * placements > limit:
        raise InputError(
            f"{path}: repeats its meshes to {placements:,} pieces with {vertices:,} vertices and {faces:,} "
            "faces, more than the limit for a file of its length; export it as PLY"
        )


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
        values = self.stored(index)
        divided = values.dtype.kind != "f" and self.json["accessors"][index].get("normalized", fractions)
        return values / np.iinfo(values.dtype).max if divided else values

    def stored(self, index: int) -> np.ndarray:
        """(count, width) the values of an accessor as they lie in their buffer, without a copy."""
        accessor = self.json["accessors"][index]
        if "sparse" in accessor:
            raise InputError(f"{self.beside.path}: has sparse arrays; export it again from Blender")
        kind, width = np.dtype(COMPONENTS[accessor["componentType"]]), WIDTHS[accessor["type"]]
        step = max(
            self.json["bufferViews"][accessor["bufferView"]].get("byteStride", 0), width * kind.itemsize
        )
        data, start = self._view(accessor["bufferView"]), accessor.get("byteOffset", 0)
        return np.ndarray((accessor["count"], width), kind, data, start, (step, kind.itemsize))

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

    def _image(self, index: int) -> Texture | None:
        image = self.json["images"][index]
        data = _embedded(image["uri"]) if "uri" in image else bytes(self._view(image["bufferView"]))
        return self.beside.texture(f"image {index}" if data else image["uri"], data)


def _embedded(uri: str) -> bytes | None:
    return b64decode(uri.partition(",")[2]) if uri.startswith("data:") else None


def _nodes(content: Json) -> Iterator[tuple[np.ndarray, Json]]:
    """Each node of the scene, and the (4, 4) transform from it to the world."""
    from scipy.spatial.transform import Rotation

    nodes = content.get("nodes") or [{"mesh": mesh} for mesh in range(len(content.get("meshes", ())))]
    if content.get("scenes"):
        roots = content["scenes"][content.get("scene", 0)].get("nodes", ())
    else:  # a library of parts, all of which are taken
        children = {child for node in nodes for child in node.get("children", ())}
        roots = [index for index in range(len(nodes)) if index not in children]
    queue, seen = [(np.eye(4), index) for index in roots], set()
    for parent, index in queue:
        if index in seen:
            raise ValueError("a node has two parents")
        seen.add(index)
        node, local = nodes[index], np.eye(4)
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
    material = file.json["materials"][primitive["material"]] if "material" in primitive else {}
    factor, mapping = _color(material, painted=colors is not None)

    rgb = None
    if colors is not None:
        light = colors[:, :3]
        if SRGB_GENERATOR in file.json.get("asset", {}).get("generator", ""):
            light = to_linear(to_rgb(light))
        rgb = from_linear(light * factor)
    elif "material" in primitive:
        rgb = np.tile(from_linear(factor[None]), (len(xyz), 1))
    part = Part(xyz, faces, rgb, attribute("NORMAL"), painted=colors is not None)
    if mapping is None:
        return part

    transform = mapping.get("extensions", {}).get(TRANSFORM, {})
    coordinates = attribute(f"TEXCOORD_{transform.get('texCoord', mapping.get('texCoord', 0))}")
    texture = file.json["textures"][mapping["index"]]
    source = texture.get("extensions", {}).get(WEBP, texture).get("source")
    if coordinates is None or source is None:
        return part
    sampler = file.json["samplers"][texture["sampler"]] if "sampler" in texture else {}
    wraps = WRAPS.get(sampler.get("wrapS", 0), "repeat"), WRAPS.get(sampler.get("wrapT", 0), "repeat")
    uv = _transformed(coordinates[: len(xyz)], transform)[part.faces]
    return replace(part, texture=file.image(source), uv=uv, wraps=wraps)


def _triangles(order: np.ndarray, mode: int) -> np.ndarray:
    if mode in (POINTS, TRIANGLES):
        return order[: 0 if mode == POINTS else None].reshape(-1, 3)
    if mode == FAN:
        return order[fans(np.array([len(order)]))[0]]
    first = np.arange(len(order) - 2)
    return order[np.column_stack([first, first + 1 + first % 2, first + 2 - first % 2])]


def _color(material: Json, painted: bool) -> tuple[np.ndarray, Json | None]:
    """A material's (3,) linear factor, and which texture it takes and how.

    These are the base colour's, unless that shows nothing: baked scans may emit their colours instead.
    """
    older = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness")
    model, key = (older, "diffuse") if older else (material.get("pbrMetallicRoughness", {}), "baseColor")
    factor, mapping = np.array(model.get(key + "Factor", (1, 1, 1))[:3], float), model.get(key + "Texture")
    emitted = np.array(material.get("emissiveFactor", (0, 0, 0)), float)
    only_emits_a_texture = "emissiveTexture" in material and mapping is None and not painted
    if emitted.any() and (only_emits_a_texture or not factor.any()):
        return emitted, material.get("emissiveTexture")
    return factor, mapping


def _transformed(uv: np.ndarray, transform: Json) -> np.ndarray:
    """Scaled, turned and moved coordinates, counted from the image's bottom and not its top."""
    cos, sin = np.cos(transform.get("rotation", 0)), np.sin(transform.get("rotation", 0))
    uv = (uv * transform.get("scale", 1.0)) @ np.array([[cos, -sin], [sin, cos]]) + transform.get("offset", 0)
    return uv * (1, -1) + (0, 1)
