"""Coloured points from PLY, OBJ and GLB files, which trimesh parses."""

import io
import json
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from densecap3d.formats.limits import MAX_SCAN_BYTES, MAX_SCAN_POINTS, check_count, check_size
from densecap3d.formats.mesh import GENERATED, parse_ply, to_rgb, vertex_normals
from densecap3d.structures.errors import InputError

SURFACE_POINTS = 200_000
"""How many points are drawn from the triangles of a coarse mesh."""
COARSE = 1 / 20_000
"""A triangle with more than this share of the whole area is too large for its corners to stand for it."""
GREY = 128
COMPRESSION = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_mesh_quantization"}


class Points(NamedTuple):
    """What a file holds, before any cleaning."""

    xyz: np.ndarray  # (N, 3)
    rgb: np.ndarray | None = None  # (N, 3) uint8
    normals: np.ndarray | None = None  # (N, 3)
    up: np.ndarray | None = None


def read_ply(path: Path) -> Points:
    """A text or binary PLY cloud or mesh."""
    beside = _SideFiles(path)
    mesh, header = parse_ply(path, beside)
    if header.lower().count(b"comment texturefile") > 1:
        beside.faults.append("it has several textures, which are read from OBJ and GLB files only")
    if GENERATED.encode() in header:  # coarse, but its vertices are the very points that models train on
        return _Part.of(mesh).vertices()._replace(up=np.array([0.0, 0.0, 1.0]))
    return _points([_Part.of(mesh)], beside)


def read_obj(path: Path) -> Points:
    """An OBJ cloud or mesh, with the materials and textures that lie beside it."""
    from trimesh.exchange.obj import load_obj

    beside: Any = _SideFiles(path)
    text = re.sub(r"\n +", "\n", path.read_text(encoding="utf-8-sig", errors="replace").replace("\t", " "))
    check_count(path, text.count("\nv "), MAX_SCAN_POINTS, "vertices")
    content = load_obj(io.StringIO(text), beside)
    meshes = content["geometry"].values() if "geometry" in content else [content]
    return _points([_Part.of(mesh) for mesh in meshes], beside)


def read_glb(path: Path) -> Points:
    """Every mesh and cloud of a binary glTF scene, where its nodes put it."""
    from trimesh.exchange.gltf import load_glb
    from trimesh.scene.transforms import SceneGraph

    beside: Any = _SideFiles(path)
    with path.open("rb") as file:
        if (start := file.read(20))[:4] != b"glTF":
            raise ValueError("its header is wrong")
        header = json.loads(file.read(min(int.from_bytes(start[12:16], "little"), path.stat().st_size)))
        if needed := COMPRESSION.intersection(header.get("extensionsRequired", ())):
            raise InputError(f"{path}: is compressed with {min(needed)}; export it without compression")
        values = sum(accessor["count"] for accessor in header.get("accessors", ()))
        check_count(path, values, 10 * MAX_SCAN_POINTS, "vertex attributes and indices")
        file.seek(0)
        content = load_glb(file, beside)
    graph = SceneGraph(content["base_frame"])
    for edge in content["graph"]:
        graph.update(**edge)
    placed = [(matrix, content["geometry"][name]) for matrix, name in map(graph.get, graph.nodes_geometry)]
    check_count(path, sum(len(mesh["vertices"]) for _, mesh in placed), MAX_SCAN_POINTS, "vertices")
    check_count(path, sum(len(mesh.get("faces", ())) for _, mesh in placed), 3 * MAX_SCAN_POINTS, "faces")
    # glTF asks for linear vertex colours. Blender complies, while scanning tools store them as seen.
    linear = "Blender" in header.get("asset", {}).get("generator", "")
    parts = [_Part.of(mesh, linear).moved(matrix) for matrix, mesh in placed if "entities" not in mesh]
    return _points(parts, beside)._replace(up=np.array([0.0, 1.0, 0.0]))


class _SideFiles:
    """Gives trimesh the files that a mesh names, from the mesh's own folder and from nowhere else."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.faults: list[str] = []

    def get(self, name: str) -> bytes:
        folder, given = self.path.parent.resolve(), PureWindowsPath(name.strip())
        for relative in (given.as_posix(), unquote(given.as_posix()), given.name):
            if (file := (folder / relative).resolve()).is_relative_to(folder) and file.is_file():
                check_size(file, MAX_SCAN_BYTES)
                return file.read_bytes()
        self.faults.append(f"{name!r} is not in its folder")
        raise FileNotFoundError(self.faults[-1])

    __getitem__ = get


@dataclass(frozen=True)
class _Part:
    """One mesh or cloud with one material."""

    xyz: np.ndarray  # (N, 3) float64
    faces: np.ndarray  # (F, 3), none in a cloud
    normals: np.ndarray | None
    rgb: np.ndarray | None
    uv: np.ndarray | None = None  # (N, 2), if there is a texture
    texture: Any = None
    painted: bool = False  # whether the colours are the vertices' own, and not a material's

    @classmethod
    def of(cls, mesh: dict[str, Any], linear: bool = False) -> "_Part":
        from trimesh.geometry import triangulate_quads

        xyz = np.asarray(mesh["vertices"], np.float64)
        faces = np.asarray(triangulate_quads(mesh.get("faces", ())), np.int64).reshape(-1, 3)
        if xyz.shape[1:] != (3,) or (faces.size and not 0 <= faces.min() <= faces.max() < len(xyz)):
            raise ValueError("its faces and vertices do not fit together")
        faces = faces[np.isfinite(xyz.sum(1))[faces].all(1)]
        visual, normals = mesh.get("visual"), mesh.get("vertex_normals")
        material, uv = getattr(visual, "material", None), getattr(visual, "uv", None)
        texture = getattr(material, "baseColorTexture", None) or getattr(material, "image", None)
        if uv is not None and getattr(texture, "format", None):  # trimesh's stand-in image has no format
            return cls(xyz, faces, normals, None, np.nan_to_num(uv), texture)
        colors = mesh.get("vertex_colors", getattr(visual, "vertex_attributes", {}).get("color"))
        if colors is not None and linear:
            colors = (colors / (1 if colors.dtype.kind == "f" else np.iinfo(colors.dtype).max)) ** (1 / 2.2)
        if (
            colors is None
            and (of_faces := mesh.get("face_colors")) is not None
            and len(of_faces) == len(faces)
        ):
            corners = np.arange(faces.size).reshape(-1, 3)
            return cls(xyz[faces.ravel()], corners, None, to_rgb(of_faces.repeat(3, axis=0)))
        painted = colors is not None
        if colors is None and material is not None:
            colors = np.tile(material.main_color, (len(xyz), 1))
        if any(values is not None and len(values) != len(xyz) for values in (colors, normals)):
            raise ValueError("it has other numbers of colours or normals than of vertices")
        return cls(xyz, faces, normals, to_rgb(colors), painted=painted)

    def moved(self, matrix: np.ndarray) -> "_Part":
        """The part under a (4, 4) transform. A mirror image keeps its front."""
        linear = matrix[:3, :3]
        return replace(
            self,
            xyz=self.xyz @ linear.T + matrix[:3, 3],
            faces=self.faces[:, ::-1] if np.linalg.det(linear) < 0 else self.faces,
            normals=None if self.normals is None else self.normals @ np.linalg.pinv(linear),
        )

    def crosses(self) -> np.ndarray:
        """(F, 3) each triangle's normal, as long as twice its area."""
        first, second, third = (self.xyz[corner] for corner in self.faces.T)
        return np.cross(second - first, third - first)

    def vertices(self) -> Points:
        normals = vertex_normals(self.xyz, self.faces) if len(self.faces) else self.normals
        return Points(self.xyz, self.rgb if self.uv is None else self._texels(self.uv), normals)

    def sample(self, expected: np.ndarray, rng: np.random.Generator) -> Points:
        """Points on the surface, with (F,) `expected` of them on each triangle."""
        chosen = np.repeat(np.arange(len(self.faces)), rng.poisson(expected))
        weights = rng.dirichlet(np.ones(3), len(chosen))

        def blend(values: np.ndarray) -> np.ndarray:
            return np.einsum("nk,nkc->nc", weights, values[self.faces[chosen]])

        rgb = None if self.rgb is None else np.rint(blend(self.rgb)).astype(np.uint8)
        rgb = rgb if self.uv is None else self._texels(blend(self.uv))
        return Points(blend(self.xyz), rgb, self.crosses()[chosen])

    def _texels(self, uv: np.ndarray) -> np.ndarray:
        pixels = np.asarray(self.texture.convert("RGB"))[::-1]
        size = np.array(self.texture.size)
        inside = np.where((uv < 0) | (uv > 1), uv % 1, uv)  # a texture repeats
        x, y = np.minimum(inside * size, size - 1).astype(np.intp).T
        return pixels[y, x]


def _points(parts: list[_Part], beside: _SideFiles) -> Points:
    """The vertices of all parts, or points on their surface if the mesh is coarse."""
    if not parts:
        raise InputError(f"{beside.path}: holds no vertices")
    areas = [np.linalg.norm(part.crosses(), axis=1) for part in parts]
    total, rng = sum(area.sum() for area in areas), np.random.default_rng(0)
    coarse = sum(area[area > COARSE * total].sum() for area in areas) > 0.1 * total
    pieces = [
        part.sample(area * SURFACE_POINTS / total, rng) if coarse and len(area) else part.vertices()
        for part, area in zip(parts, areas, strict=True)
    ]

    def join(field: str, fill: int) -> np.ndarray | None:
        values = [getattr(piece, field) for piece in pieces]
        if all(value is None for value in values):
            return None
        blanks = (np.full(piece.xyz.shape, fill, np.uint8) for piece in pieces)
        return np.vstack(
            [blank if value is None else value for value, blank in zip(values, blanks, strict=True)]
        )

    rgb = join("rgb", GREY)
    if beside.faults:
        warnings.warn(f"{beside.path}: read without its textures, since {beside.faults[0]}", stacklevel=2)
        rgb = rgb if all(part.painted for part in parts) else None
    return Points(np.vstack([piece.xyz for piece in pieces]), rgb, join("normals", 0))
