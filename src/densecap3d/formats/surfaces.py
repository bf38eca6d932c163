"""Coloured points from the parts of a mesh, whichever format they came in."""

import warnings
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from densecap3d.formats.columns import Points, to_rgb
from densecap3d.formats.mesh import vertex_normals
from densecap3d.formats.ply import ranges
from densecap3d.formats.side_files import SideFiles, Texture
from densecap3d.structures.errors import InputError

SURFACE_POINTS = 200_000
"""How many points are drawn from the triangles of a coarse mesh."""
COARSE = 1 / 20_000
"""A triangle with more than this share of the whole area is too large for its corners to stand for it."""
CLOUD_LEAD = 10
"""A cloud with this many points for each triangle beside it is the scan, and the triangles are markers."""
GREY = 128

Wrap = Literal["repeat", "clamp", "mirror"]
"""What a texture shows beyond its edge."""


@dataclass
class Part:
    """One mesh or cloud with one material. Where it has both colours and a texture, they multiply."""

    xyz: np.ndarray  # (N, 3)
    faces: np.ndarray  # (F, 3), none in a cloud
    rgb: np.ndarray | None = None  # (N, 3) uint8
    normals: np.ndarray | None = None  # (N, 3), which only a cloud needs
    texture: Texture | None = None
    uv: np.ndarray | None = None  # (F, 3, 2) where each corner lies in the texture, from its bottom left
    painted: bool = True  # whether the colours are the vertices' own, and not a material's
    wraps: tuple[Wrap, Wrap] = ("repeat", "repeat")  # along u and v

    def __post_init__(self) -> None:
        self.xyz, faces = np.asarray(self.xyz, np.float64), np.asarray(self.faces, np.int64)
        if faces.size and not 0 <= faces.min() <= faces.max() < len(self.xyz):
            raise ValueError("its faces and vertices do not fit together")
        if any(values is not None and values.shape != self.xyz.shape for values in (self.rgb, self.normals)):
            raise ValueError("it has other numbers of colours or normals than of vertices")
        finite = np.isfinite(self.xyz)
        whole = slice(None) if finite.all() else finite.all(1)[faces].all(1)
        self.faces, self.uv = faces[whole], None if self.uv is None else np.nan_to_num(self.uv[whole])

    def trimmed(self) -> "Part":
        """The mesh without the vertices that no face uses. A cloud stays whole."""
        used = np.bincount(self.faces.ravel(), minlength=len(self.xyz)) > 0
        if used.all() or not used.any():
            return self
        rgb = None if self.rgb is None else self.rgb[used]
        return replace(self, xyz=self.xyz[used], faces=used.cumsum()[self.faces] - 1, rgb=rgb, normals=None)

    def moved(self, matrix: np.ndarray) -> "Part":
        """The part under a (4, 4) transform. A mirror image keeps its front."""
        linear = matrix[:3, :3]
        order = slice(None, None, -1 if np.linalg.det(linear) < 0 else 1)
        return replace(
            self,
            xyz=self.xyz @ linear.T + matrix[:3, 3],
            faces=self.faces[:, order],
            normals=None if self.normals is None else self.normals @ np.linalg.pinv(linear),
            uv=None if self.uv is None else self.uv[:, order],
        )

    def crosses(self) -> np.ndarray:
        """(F, 3) each triangle's normal, as long as twice its area."""
        first, second, third = (self.xyz.take(corner, axis=0) for corner in self.faces.T)
        return np.cross(second - first, third - first)

    def vertices(self) -> Points:
        """The vertices. One on a seam of the texture takes the colour of either side."""
        if not len(self.faces):
            return Points(self.xyz, self.rgb, self.normals)
        uv = None
        if self.uv is not None:
            uv = np.zeros((len(self.xyz), 2))
            uv[self.faces] = self.uv
        return Points(self.xyz, self._textured(self.rgb, uv), vertex_normals(self.xyz, self.faces))

    def sample(self, expected: np.ndarray, rng: np.random.Generator) -> Points:
        """Points on the surface, with (F,) `expected` of them on each triangle."""
        chosen = np.repeat(np.arange(len(self.faces)), rng.poisson(expected))
        faces, weights = self.faces[chosen], rng.dirichlet(np.ones(3), len(chosen))

        def blend(corners: np.ndarray) -> np.ndarray:
            return np.einsum("nk,nkc->nc", weights, corners)

        rgb = None if self.rgb is None else np.rint(blend(self.rgb[faces])).astype(np.uint8)
        uv = None if self.uv is None else blend(self.uv[chosen])
        return Points(blend(self.xyz[faces]), self._textured(rgb, uv), self.crosses()[chosen])

    def _textured(self, rgb: np.ndarray | None, uv: np.ndarray | None) -> np.ndarray | None:
        if self.texture is None or uv is None:
            return rgb
        height, width, _ = self.texture.texels.shape
        x = _texel_indices(uv[:, 0], width, self.wraps[0])
        y = _texel_indices(uv[:, 1], height, self.wraps[1])
        texels = self.texture.texels[y, x]
        return texels if rgb is None else from_linear(to_linear(texels) * to_linear(rgb))


def _texel_indices(coordinates: np.ndarray, size: int, wrap: Wrap) -> np.ndarray:
    """(N,) the columns or rows of a texture at these coordinates, which cross it from 0 to 1."""
    if wrap == "repeat":
        coordinates = np.where(coordinates == 1, 1, coordinates % 1)
    elif wrap == "mirror":
        coordinates = 1 - np.abs(coordinates % 2 - 1)
    return (coordinates * size).clip(0, size - 1).astype(np.intp)


def to_linear(rgb: np.ndarray) -> np.ndarray:
    """The light, from 0 to 1, of uint8 sRGB colours."""
    seen = np.arange(256) / 255
    return np.where(seen <= 0.04045, seen / 12.92, ((seen + 0.055) / 1.055) ** 2.4)[rgb]


def from_linear(light: np.ndarray) -> np.ndarray:
    """(N, 3) uint8 sRGB colours from their light."""
    light = light.clip(0, 1)
    return to_rgb(np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055))


def fans(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut polygons of these sizes into triangles: (F, 3) places among all corners, and (F,) the polygon."""
    triangles = np.maximum(sizes - 2, 0)
    polygon = np.arange(len(sizes)).repeat(triangles)
    first = (sizes.cumsum() - sizes)[polygon]
    second = first + ranges(triangles) + 1
    return np.column_stack([first, second, second + 1]), polygon


def _without_markers(parts: list[Part], beside: SideFiles) -> list[Part]:
    """Leave out a few triangles beside a cloud, such as the cameras that a reconstruction draws."""
    clouds = [part for part in parts if not len(part.faces)]
    points, triangles = sum(len(part.xyz) for part in clouds), sum(len(part.faces) for part in parts)
    if not triangles or points < CLOUD_LEAD * triangles:
        return parts
    message = (
        f"{beside.path}: read its cloud of {points:,} points without the {triangles:,} triangles beside it"
    )
    warnings.warn(message, stacklevel=2)
    return clouds


def surface_points(parts: list[Part], beside: SideFiles) -> Points:
    """The vertices of all parts, or points on their surface if the mesh is coarse."""
    if not parts:
        raise InputError(f"{beside.path}: holds no vertices")
    beside.check_textures()
    parts = _without_markers(parts, beside)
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
        rgb = rgb if all(part.painted and part.rgb is not None for part in parts) else None
    textured = any(part.texture is not None for part in parts)
    return Points(np.vstack([piece.xyz for piece in pieces]), rgb, join("normals", 0), textured=textured)
