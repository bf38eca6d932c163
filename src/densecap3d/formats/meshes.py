"""PLY, OBJ and STL files as parts of a mesh."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from densecap3d.formats.columns import Points, from_names, named_colors, stack, to_rgb
from densecap3d.formats.limits import MAX_SCAN_POINTS, check_count
from densecap3d.formats.mesh import GENERATED
from densecap3d.formats.ply import Ply, parse_ply
from densecap3d.formats.side_files import SideFiles
from densecap3d.formats.surfaces import Part, fans, surface_points
from densecap3d.structures.errors import InputError

MIN_OPACITY = 0.05
"""The share of a splat's highest opacity under which a Gaussian is left out."""


def read_ply(path: Path) -> Points:
    """A text or binary PLY cloud, mesh or Gaussian splat."""
    ply, beside = parse_ply(path), SideFiles(path)
    if "packed_position" in ply.vertex:
        raise InputError(f"{path}: is a compressed splat; export it from SuperSplat without compression")
    points = from_names(path, ply.vertex)
    if not ply.face:
        return _without_faint_splats(points, ply)
    corners, polygon = fans(ply.polygons.sizes)
    faces = ply.polygons.values[corners]
    mesh = Part(points.xyz, faces, points.rgb)
    if GENERATED in ply.header:  # coarse, but its vertices are the very points that models train on
        return mesh.vertices()._replace(up=np.array([0.0, 0.0, 1.0]))
    names = re.findall(r"(?im)^comment\s+TextureFile[ \t]++(.*\S)", ply.header)
    textures = [beside.texture(name) for name in names]
    if textures and not beside.faults and (uv := _ply_uv(ply)) is not None:
        numbers = ply.face.get("texnumber", np.zeros(len(ply.polygons.sizes), int))[polygon]
        parts = [
            Part(points.xyz, faces[own], texture=texture, uv=uv[corners[own]]).trimmed()
            for number, texture in (*enumerate(textures), (-1, None))  # MeshLab's number for no texture
            if (own := numbers == number).any()
        ]
        return surface_points(parts, beside)
    if points.rgb is None and (colors := named_colors(ply.face)) is not None:
        separate = np.arange(faces.size).reshape(-1, 3)
        mesh = Part(points.xyz[faces.ravel()], separate, colors[polygon].repeat(3, axis=0))
    return surface_points([mesh], beside)


def _without_faint_splats(points: Points, ply: Ply) -> Points:
    """A splat's training leaves Gaussians in the air that no viewer shows."""
    opacity = stack(ply.vertex, "opacity")  # (N, 1)
    if opacity is None:
        return points
    stored_as_logit = opacity.dtype.kind == "f" and (opacity.min() < 0 or opacity.max() > 1)
    if stored_as_logit:
        opacity = 1 / (1 + np.exp(-opacity))
    visible = opacity[:, 0] >= MIN_OPACITY * np.nanmax(opacity)
    rgb, normals = (None if values is None else values[visible] for values in (points.rgb, points.normals))
    return Points(points.xyz[visible], rgb, normals)


def _ply_uv(ply: Ply) -> np.ndarray | None:
    """The texture coordinates of every corner of every face, which are stored by face or by vertex."""
    if "texcoord" in ply.face:
        sizes, values = ply.face["texcoord"]
        uv = np.zeros((len(ply.polygons.values), 2))
        uv[(sizes > 0).repeat(ply.polygons.sizes)] = values.reshape(-1, 2)
        return uv
    of_vertices = stack(ply.vertex, "s t", "u v", "texture_u texture_v")
    return None if of_vertices is None else of_vertices[ply.polygons.values]


def read_obj(path: Path) -> Points:
    """An OBJ cloud or mesh, with the materials and textures that lie beside it."""
    from trimesh.exchange.obj import load_obj  # slow to import

    text = "\n" + path.read_text(encoding="utf-8-sig", errors="replace").replace("\t", " ")
    text = re.sub(r"\n +", "\n", text)
    check_count(path, text.count("\nv "), MAX_SCAN_POINTS, "vertices")
    if re.search(r"\nf [\d /]*-", text):
        text = "\n".join(_counted_from_the_start(text.split("\n")))
    beside: Any = _Resolver(path)
    content = load_obj(io.StringIO(text), beside)
    meshes = content["geometry"].values() if "geometry" in content else [content]
    return surface_points([_obj_part(mesh, beside) for mesh in meshes], beside)


class _Resolver(SideFiles):
    """How trimesh asks for a material library and for a texture. It says nothing if it cannot read them."""

    __getitem__ = SideFiles.read

    def get(self, name: str) -> bytes:
        self.texture(name, data := self.read(name))
        return data


def _counted_from_the_start(lines: list[str]) -> Iterator[str]:
    """A negative index counts back from the vertices read so far, but in trimesh from the file's last."""
    counts = {"v": 0, "vt": 0, "vn": 0}
    for line in lines:
        key, _, rest = line.partition(" ")
        if key in counts:
            counts[key] += 1
        elif key == "f":
            corners = (zip(corner.split("/"), counts.values(), strict=False) for corner in rest.split())
            line = "f " + " ".join(
                "/".join(str(count + 1 + int(index)) if "-" in index else index for index, count in corner)
                for corner in corners
            )
        yield line


def _obj_part(mesh: dict[str, Any], beside: SideFiles) -> Part:
    xyz, polygons = mesh["vertices"], mesh.get("faces", np.empty((0, 3)))
    faces = polygons.ravel()[fans(np.full(len(polygons), polygons.shape[1]))[0]]
    visual: Any = mesh.get("visual")
    material = visual and visual.material
    if material and material.image and not material.image.format:  # trimesh's stand-in for no material
        material = None
    if material and material.image and visual.uv is not None:
        # trimesh opens an image anew for each material that names it.
        texture = beside.texture("its texture", material.image.fp.getvalue())
        return Part(xyz, faces, texture=texture, uv=visual.uv[faces])
    if material and "vertex_colors" not in mesh:
        return Part(xyz, faces, np.tile(material.diffuse[:3], (len(xyz), 1)), painted=False)
    rgb = to_rgb(mesh["vertex_colors"]) if "vertex_colors" in mesh else None
    return Part(xyz, faces, rgb, mesh.get("vertex_normals"))


def read_stl(path: Path) -> Points:
    """A text or binary STL mesh, which has no colours."""
    from trimesh import load

    mesh: Any = load(path, force="mesh")
    return surface_points([Part(mesh.vertices, mesh.faces)], SideFiles(path))
