"""A scan from whatever holds it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from densecap3d.formats import arrays, scannet
from densecap3d.formats.archives import check_scans, read_archive
from densecap3d.formats.layout import Layout, ScanFiles, find_side_file, parents
from densecap3d.formats.mesh import GENERATED
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects, Scan


def read_scan(path: Path | str) -> Scan:
    """Read a ScanNet scan folder, any of a scan's `scannet_data` arrays, or a point cloud or mesh file.

    ScanNet's scans come aligned and whole, with their objects if they are labelled.
    """
    return replace(_read(Path(path)), generated=is_generated(Path(path)))


def is_generated(path: Path) -> bool:
    """Whether `synth` wrote this mesh, or the first one in this folder of a scan or of many."""
    patterns = "*.ply", "*/*.ply", "scans/*/*.ply"
    mesh = (
        next((mesh for pattern in patterns for mesh in path.glob(pattern)), None) if path.is_dir() else path
    )
    if mesh is None or mesh.suffix.lower() != ".ply":
        return False
    with suppress(OSError), mesh.open("rb") as file:  # a reader names what is wrong with it
        return GENERATED.encode() in file.read(256)
    return False


def _read(path: Path) -> Scan:
    if meshes := list(path.glob(f"[!.]*{scannet.MESH}")) if path.is_dir() else []:
        return _read_folder(path, meshes)
    match = arrays.ARRAY_NAME.fullmatch(path.name)
    if match and path.exists():
        lone_points = (
            path.name.endswith(arrays.UNALIGNED) and not path.with_name(match[1] + arrays.POINTS).exists()
        )
        if not lone_points:
            return arrays.read_arrays(path.parent, match[1])
    from densecap3d.formats.clouds import read_cloud

    return read_cloud(path)


def read_objects(path: Path | str, scene_ids: Iterable[str]) -> dict[str, Objects]:
    """The true boxes of scans, in ScanRefer's classes.

    Args:
        path: A ScanNet root, its `scans` folder, a folder of `_aligned_bbox.npy` files, or an `.npz` file
            with one such (K, 8) array for each scan.
        scene_ids: The scans, all of which must be there.
    """
    path, names = Path(path), list(dict.fromkeys(scene_ids))
    if path.suffix.lower() == ".npz" and not path.is_dir():
        return read_archive(path, arrays.objects_from_boxes, names)
    layout = Layout(path)
    check_scans(path, names, layout.scans)
    label_map = layout.read_label_map() if layout.raw else None
    return {name: _read_objects(layout.scans[name], label_map) for name in names}


def _read_folder(folder: Path, meshes: list[Path]) -> Scan:
    if len(meshes) > 1:
        raise InputError(
            f"{folder}: a scan's folder holds one <scan>{scannet.MESH}, but this has {len(meshes)}"
        )
    files = ScanFiles(meshes[0].name.removesuffix(scannet.MESH), folder, raw=True)
    label_map = find_side_file(scannet.LABEL_MAP, [folder, *parents(folder)]) if files.has_labels() else None
    return files.read(scannet.read_label_map(label_map) if label_map else None)


def _read_objects(files: ScanFiles, label_map: scannet.LabelMap | None) -> Objects:
    if not files.raw:
        return arrays.read_boxes(files.path(arrays.BOXES))
    objects = scannet.read_raw(files.folder, files.name, label_map, normals=False).objects
    assert objects is not None
    return objects
