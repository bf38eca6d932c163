"""One scan, saved in every format."""

import json
import struct

import laspy
import numpy as np
import trimesh
from pypcd4 import Encoding, PointCloud

Y_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
"""Takes z to y."""

KINDS = (
    "mesh.ply",
    "text.ply",
    "cloud.ply",
    "mesh.obj",
    "mesh.glb",
    "ascii.pcd",
    "binary.pcd",
    "binary_compressed.pcd",
    "cloud.las",
    "cloud.laz",
    "cloud.npy",
)


def turn(angle):
    """A right-handed rotation about z."""
    return trimesh.transformations.rotation_matrix(angle, (0, 0, 1))[:3, :3]


def export(path, xyz, rgb, faces=None):
    """Save a z-up scan as the one of `KINDS` that ends the file's name. GLB gets y up."""
    kind = path.stem.rpartition("-")[2]
    if path.suffix == ".npy":
        np.save(path, np.hstack([xyz, rgb]))
    elif path.suffix == ".pcd":
        packed = PointCloud.encode_rgb(rgb).view(np.uint32 if kind == "ascii" else np.float32)  # as PCL does
        types = [np.float32] * 3 + [packed.dtype]
        PointCloud.from_points([*xyz.T, packed], ("x", "y", "z", "rgb"), types).save(path, Encoding(kind))
    elif path.suffix in (".las", ".laz"):
        las = laspy.create(point_format=2)
        las.header.offsets, las.header.scales = xyz.min(0), np.full(3, 1e-4)
        las.x, las.y, las.z = xyz.T
        las.red, las.green, las.blue = rgb.T.astype(np.uint16) * 257
        las.write(path)
    elif path.suffix == ".glb":
        seen = rgb / 255
        light = np.where(seen > 0.04045, ((seen + 0.055) / 1.055) ** 2.4, seen / 12.92)
        write_glb(path, [{"POSITION": xyz @ Y_UP.T, "COLOR_0": light, "indices": faces}])
    elif kind == "cloud":
        trimesh.PointCloud(xyz, rgb).export(path)
    else:
        mesh = trimesh.Trimesh(xyz, faces, vertex_colors=rgb, process=False)
        mesh.export(path, **({"encoding": "ascii"} if kind == "text" else {}))
    return path


def write_glb(path, primitives, image=None, **content):
    """One mesh, whose primitives hold their arrays in place of accessors. `content` is added to the JSON."""
    blobs, accessors = [image] if image else [], []

    def add(array):
        array = array.astype("<f4") if array.dtype.kind == "f" else array
        component = {"uint8": 5121, "uint16": 5123, "uint32": 5125, "float32": 5126}[array.dtype.name]
        kind = f"VEC{array.shape[1]}" if array.ndim == 2 else "SCALAR"
        accessors.append(
            {"bufferView": len(blobs), "componentType": component, "count": len(array), "type": kind}
        )
        blobs.append(array.tobytes())
        return len(accessors) - 1

    def stored(given):
        primitive = {key: given[key] for key in ("material", "mode") if key in given}
        primitive["attributes"] = {key: add(values) for key, values in given.items() if key.isupper()}
        if given.get("indices") is not None:
            primitive["indices"] = add(np.ravel(given["indices"]).astype(np.uint32))
        return primitive

    mesh = {"primitives": [stored(primitive) for primitive in primitives]}
    data, views = b"", []
    for blob in blobs:
        views.append({"buffer": 0, "byteOffset": len(data), "byteLength": len(blob)})
        data += blob + bytes(-len(blob) % 4)
    scene = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [mesh],
    }
    scene |= {"accessors": accessors, "bufferViews": views, "buffers": [{"byteLength": len(data)}]}
    if image:
        scene |= {"images": [{"bufferView": 0, "mimeType": "image/png"}], "textures": [{"source": 0}]}
    text = json.dumps(scene | content).encode()
    text += b" " * (-len(text) % 4)
    head = struct.pack("<4s3I4s", b"glTF", 2, 28 + len(text) + len(data), len(text), b"JSON")
    path.write_bytes(head + text + struct.pack("<I4s", len(data), b"BIN") + data)
    return path


def write_ply(path, elements, comments=(), order="<"):
    """Each element maps its properties, such as "uchar red" or "list uchar int corners", to their rows."""
    codes = {"char": "b", "uchar": "B", "ushort": "H", "int": "i", "uint": "I", "float": "f", "double": "d"}
    encoding = {"<": "binary_little_endian", ">": "binary_big_endian", "text": "ascii"}[order]
    header, body = ["ply", f"format {encoding} 1.0", *(f"comment {line}" for line in comments)], []
    for name, properties in elements.items():
        header += [f"element {name} {len(next(iter(properties.values()), ()))}"]
        header += [f"property {declaration}" for declaration in properties]
        for row in zip(*properties.values(), strict=True):
            cells = []
            for (*kinds, _), value in zip(map(str.split, properties), row, strict=True):
                cells += [(kinds[1], len(value))] if kinds[0] == "list" else []
                cells += [(kinds[-1], one) for one in np.ravel(value).tolist()]
            kinds, values = zip(*cells, strict=True)
            if order == "text":
                body.append(" ".join(map(str, values)).encode() + b"\n")
            else:
                body.append(struct.pack(order + "".join(map(codes.get, kinds)), *values))
    path.write_bytes("\n".join([*header, "end_header\n"]).encode() + b"".join(body))
    return path
