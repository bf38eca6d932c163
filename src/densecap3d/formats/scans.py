"""A scan from whatever holds it."""

from collections.abc import Iterable
from pathlib import Path

from densecap3d.formats import arrays, scannet
from densecap3d.formats.layout import Layout, ScanFiles, find_side_file, parents
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects, Scan


def read_scan(path: Path | str) -> Scan:
    """Read a ScanNet scan folder, any of a scan's `scannet_data` arrays, or a point cloud or mesh file.

    ScanNet's scans come aligned and whole, with their objects if they are labelled.
    """
    path = Path(path)
    if path.is_dir():
        return _read_folder(path)
    match = arrays.ARRAY_NAME.fullmatch(path.name)
    if match and path.exists():
        lone_points = (
            path.name.endswith(arrays.UNALIGNED) and not path.with_name(match[1] + arrays.POINTS).exists()
        )
        if not lone_points:
            return arrays.read_arrays(path.parent, match[1])
    from densecap3d.formats.clouds import read_cloud

    return read_cloud(path)


def read_objects(root: Path | str, scene_ids: Iterable[str]) -> dict[str, Objects]:
    """The true boxes of scans in a ScanNet root, its `scans` folder or a folder of `_aligned_bbox.npy`."""
    layout = Layout(Path(root))
    names = list(dict.fromkeys(scene_ids))
    if missing := [name for name in names if name not in layout.scans]:
        raise InputError(f"{root}: lacks {len(missing):,} of {len(names):,} scans, such as {missing[0]}")
    return {name: _read_objects(layout, layout.scans[name]) for name in names}


def _read_folder(folder: Path) -> Scan:
    names = [mesh.name.removesuffix(scannet.MESH) for mesh in folder.glob(f"[!.]*{scannet.MESH}")]
    if len(names) != 1:
        raise InputError(
            f"{folder}: a scan's folder holds one <scan>{scannet.MESH}, but this has {len(names)}"
        )
    files = ScanFiles(names[0], folder, raw=True)
    label_map = find_side_file(scannet.LABEL_MAP, [folder, *parents(folder)]) if files.has_labels() else None
    return files.read(scannet.read_label_map(label_map) if label_map else None)


def _read_objects(layout: Layout, files: ScanFiles) -> Objects:
    if not files.raw:
        return arrays.read_boxes(files.path(arrays.BOXES))
    objects = scannet.read_raw(files.folder, files.name, layout.label_map, normals=False).objects
    assert objects is not None
    return objects
