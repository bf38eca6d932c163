import json
import struct

import laspy
import numpy as np
import pytest
import trimesh
from PIL import Image
from tests.formats.exports import KINDS, Y_UP, export

from densecap3d import InputError, read_scan
from densecap3d.formats import surfaces
from densecap3d.formats.mesh import read_mesh

RNG = np.random.default_rng(0)
XYZ, RGB = RNG.uniform(0, 4, (60, 3)), RNG.integers(256, size=(60, 3), dtype=np.uint8)
FACES = np.arange(60).reshape(-1, 3)
UNIT = XYZ / np.linalg.norm(XYZ, axis=1, keepdims=True)
QUAD = "v 0 0 0\nv 2 0 0\nv 2 2 0\nv 0 2 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\nusemtl m\nf 1/1 2/2 3/3 4/4\n"
TEXELS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [9, 9, 9]]], np.uint8)


@pytest.fixture(autouse=True)
def few_surface_points(monkeypatch):
    monkeypatch.setattr(surfaces, "SURFACE_POINTS", 2000)


@pytest.fixture
def vertices_only(monkeypatch):
    monkeypatch.setattr(surfaces, "COARSE", 1)


def write_ply(path, xyz, colors, kind):
    header = ["ply", "format ascii 1.0", f"element vertex {len(xyz)}"]
    header += [f"property double {name}" for name in "xyz"]
    header += [f"property {kind} {name}" for name in ("red", "green", "blue")]
    np.savetxt(
        path, np.hstack([xyz, colors]), "%.14g", header="\n".join([*header, "end_header"]), comments=""
    )
    return path


def edit_glb(path, **changes):
    data = path.read_bytes()
    end = 20 + int.from_bytes(data[12:16], "little")
    text = json.dumps(json.loads(data[20:end]) | changes).encode()
    sizes = struct.pack("<II", len(data) - end + 20 + len(text), len(text))
    path.write_bytes(data[:8] + sizes + b"JSON" + text + data[end:])


def textured_quad(folder, texture="skin.png"):
    Image.fromarray(TEXELS).save(folder / "skin.png")
    (folder / "quad.mtl").write_text(f"newmtl m\nKd 1 1 1\nmap_Kd {texture}\n")
    (folder / "quad.obj").write_text("mtllib quad.mtl\n" + QUAD)
    return folder / "quad.obj"


@pytest.mark.usefixtures("vertices_only")
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_gives_the_same_points(tmp_path, kind):
    scan = read_scan(export(tmp_path / kind, XYZ, RGB, FACES))
    assert scan.name == kind[:-4]
    np.testing.assert_equal(scan.up, (0, 1, 0) if kind.endswith("glb") else None)
    np.testing.assert_allclose(scan.xyz if scan.up is None else scan.xyz @ Y_UP, XYZ, atol=1e-4)
    np.testing.assert_array_equal(scan.rgb, RGB)
    assert (scan.normals is not None) == kind.startswith(("mesh", "text"))


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files_are_read_or_named(tmp_path, kind):
    path = export(tmp_path / kind, XYZ, RGB, FACES)
    whole, rng = path.read_bytes(), np.random.default_rng(1)
    for cut in (0, 5, *[len(whole) // 2] * (kind != "mesh.obj")):  # OBJ has no counts to check
        path.write_bytes(whole[:cut])
        with pytest.raises(InputError, match=kind):
            read_scan(path)
    for _ in range(15):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        path.write_bytes(data)
        try:
            assert np.isfinite(read_scan(path).xyz).all()
        except InputError as error:
            assert kind in str(error)


@pytest.mark.parametrize(
    ("kind", "factor"), [("uchar", 1), ("ushort", 257), ("ushort", 1), ("float", 1 / 255)]
)
def test_colour_depths_far_coordinates_and_holes(tmp_path, kind, factor):
    xyz = XYZ + np.array([500_000, 5_400_000, 300])
    xyz[:2, 0] = np.nan, np.inf
    scan = read_scan(write_ply(tmp_path / "a.PLY", xyz, RGB * float(factor), kind))
    np.testing.assert_allclose(scan.xyz, xyz[2:], rtol=0, atol=1e-6)
    np.testing.assert_array_equal(scan.rgb, RGB[2:])


@pytest.mark.usefixtures("vertices_only")
@pytest.mark.parametrize("kind", ["text.ply", "mesh.obj", "ascii.pcd"])
def test_text_as_other_programs_write_it(tmp_path, kind):
    path = export(tmp_path / kind, XYZ, RGB, FACES)
    text = path.read_bytes().replace(b"ascii 1.0\n", b"ascii 1.0\ncomment K\xfcche, one element of a flat\n")
    path.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\nv ", b"\n\tv\t", 5).replace(b"\n", b" \r\n"))
    np.testing.assert_allclose(read_scan(path).xyz, XYZ, atol=1e-6)


@pytest.mark.parametrize(("kind", "factor"), [("float", 1), ("float", 1 / 255), ("ushort", 256)])
def test_scannet_meshes_are_parsed_as_any_ply(tmp_path, kind, factor):
    path = write_ply(tmp_path / "a.ply", XYZ, RGB.astype(float) * factor, kind)
    path.write_bytes(path.read_bytes().replace(b"element", b"comment caf\xe9, element face 9\nelement"))
    np.testing.assert_allclose(read_mesh(path)[1].astype(int), RGB, atol=1)


def test_a_generated_room_keeps_its_vertices(rooms, tmp_path):
    mesh = min(rooms.rglob("*.ply"))
    (tmp_path / "room.ply").write_bytes(mesh.read_bytes())
    scan, (xyz, rgb, _) = read_scan(tmp_path / "room.ply"), read_mesh(mesh)
    np.testing.assert_array_equal(np.hstack([scan.xyz, scan.rgb]), np.hstack([xyz, rgb]))
    assert scan.up.tolist() == [0, 0, 1]


def test_unused_colour_fields_are_no_colour(tmp_path):
    assert read_scan(export(tmp_path / "cloud.las", XYZ, RGB * 0)).rgb is None


@pytest.mark.parametrize(
    ("columns", "rgb", "normals"),
    [
        ([], None, None),
        ([UNIT], None, UNIT),
        ([RGB / 255], RGB, None),
        ([RGB, np.ones((60, 1))], RGB, None),
        ([RGB, UNIT], RGB, UNIT),
        ([UNIT, RGB], RGB, UNIT),
    ],
)
def test_array_columns(tmp_path, columns, rgb, normals):
    np.save(tmp_path / "a.npy", np.hstack([XYZ, *columns]))
    scan = read_scan(tmp_path / "a.npy")
    np.testing.assert_equal(scan.rgb, rgb)
    assert scan.normals is None if normals is None else np.allclose(scan.normals, normals)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (XYZ.T, "a row of numbers per point"),
        (XYZ * np.nan, "no points with finite"),
        (np.hstack([XYZ, -XYZ]), "neither colours nor normals"),
        (XYZ.astype(object), "not a .npy file"),
    ],
)
def test_bad_arrays(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=cause):
        read_scan(tmp_path / "a.npy")


@pytest.mark.parametrize("kind", ["obj", "glb"])
def test_a_coarse_textured_mesh_is_sampled(tmp_path, kind):
    path = textured_quad(tmp_path)
    if kind == "glb":
        trimesh.load(path).export(path := tmp_path / "quad.glb")
    scan = read_scan(path)
    x, y = scan.xyz[:, :2].astype(int).T
    np.testing.assert_allclose(np.bincount(2 * y + x), 500, rtol=0.2)
    np.testing.assert_array_equal(scan.rgb, TEXELS[1 - y, x])
    assert (scan.normals == (0, 0, 1)).all()


@pytest.mark.parametrize("name", ["../outside.png", "{folder}/outside.png", "file://{folder}/outside.png"])
def test_only_the_meshes_own_folder_is_read(tmp_path, name):
    Image.fromarray(TEXELS).save(tmp_path / "outside.png")
    (tmp_path / "mesh").mkdir()
    with pytest.warns(UserWarning, match=r"outside\.png' is not in its folder"):
        assert read_scan(textured_quad(tmp_path / "mesh", name.format(folder=tmp_path))).rgb is None


@pytest.mark.usefixtures("vertices_only")
def test_glb_nodes_place_and_mirror_their_meshes(tmp_path):
    cube, scene = trimesh.creation.box(), trimesh.Scene()
    scene.graph.update("shelf", matrix=trimesh.transformations.translation_matrix((10, 0, 0)))
    scene.add_geometry(cube, parent_node_name="shelf", transform=np.diag([-2.0, 2, 2, 1]))
    scene.export(tmp_path / "a.glb")
    scan = read_scan(tmp_path / "a.glb")
    np.testing.assert_allclose(scan.xyz, cube.vertices * (-2, 2, 2) + (10, 0, 0))
    assert ((scan.xyz - (10, 0, 0)) * scan.normals > 0).all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, "without compression"),
        ({"accessors": [{"count": 10**12}]}, "more than the limit"),
        ({"buffers": [{"uri": "../other.bin"}]}, r"other\.bin' is not in its folder"),
    ],
)
def test_glb_refusals(tmp_path, changes, cause):
    edit_glb(path := export(tmp_path / "mesh.glb", XYZ, RGB, FACES), **changes)
    with pytest.raises(InputError, match=cause):
        read_scan(path)


@pytest.mark.parametrize("kind", ["cloud.ply", "binary.pcd", "cloud.las"])
def test_too_many_points_are_refused_from_the_header(tmp_path, kind):
    path = export(tmp_path / kind, XYZ, RGB)
    data = path.read_bytes()
    if kind == "cloud.las":
        assert laspy.read(path).header.version == "1.2"
        path.write_bytes(data[:107] + struct.pack("<I", 600_000_000) + data[111:])
    else:
        path.write_bytes(data.replace(b" 60\n", b" 600000000\n"))
    with pytest.raises(InputError, match="more than the limit"):
        read_scan(path)


def test_real_pcd_files(real_data):
    room, frame = (read_scan(real_data / f"other_scans/{name}.pcd") for name in ("room_scan1", "capture0001"))
    assert (len(room.xyz), room.up) == (112_586, None)
    assert (len(frame.xyz), *frame.up) == (640 * 480 - 57_553, 0, -1, 0)
