import re
import struct

import laspy
import numpy as np
import pytest
from tests.formats.exports import KINDS, Y_UP, export, write_ply
from tests.formats.samples import FACES, RGB, VERTEX, XYZ, colored_ply, columns

from densecap3d import InputError, read_scan
from densecap3d.formats.mesh import read_mesh
from densecap3d.formats.ply import parse_ply

pytestmark = pytest.mark.usefixtures("few_surface_points")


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
    scan = read_scan(colored_ply(tmp_path / "a.PLY", xyz, RGB * float(factor), kind))
    np.testing.assert_allclose(scan.xyz, xyz[2:], rtol=0, atol=1e-6)
    np.testing.assert_array_equal(scan.rgb, RGB[2:])


@pytest.mark.usefixtures("vertices_only")
@pytest.mark.parametrize("kind", ["text.ply", "mesh.obj", "ascii.pcd"])
@pytest.mark.parametrize("end", [b" \r\n", b"\r"])
def test_text_as_other_programs_write_it(tmp_path, kind, end):
    path = export(tmp_path / kind, XYZ, RGB, FACES)
    text = path.read_bytes().replace(b"ascii 1.0\n", b"ascii 1.0\ncomment K\xfcche, one element of a flat\n")
    path.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\nv ", b"\n\tv\t", 5).replace(b"\n", end))
    np.testing.assert_allclose(read_scan(path).xyz, XYZ, atol=1e-6)


@pytest.mark.parametrize(("kind", "factor"), [("float", 1), ("float", 1 / 255), ("ushort", 256)])
def test_scannet_meshes_are_parsed_as_any_ply(tmp_path, kind, factor):
    path = colored_ply(tmp_path / "a.ply", XYZ, RGB.astype(float) * factor, kind)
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


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.E57", "CloudCompare"), ("a.usdz", "Blender"), ("a.spz", "SuperSplat"), ("a", "MeshLab")],
)
def test_other_formats_get_a_way_to_convert_them(tmp_path, name, advice):
    (tmp_path / name).write_bytes(b"?")
    with pytest.raises(InputError, match=f"{name}: .*{advice}"):
        read_scan(tmp_path / name)


@pytest.mark.parametrize("order", ["<", ">", "text"])
@pytest.mark.parametrize("seed", range(6))
def test_ply_lists_of_any_lengths_between_other_properties(tmp_path, order, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 7, 9) if seed % 2 else np.full(9, seed)
    polygons, labels = [rng.integers(60, size=size) for size in sizes], rng.integers(-99, 99, 9)
    weights = [rng.random(size) for size in sizes[::-1]]
    face = {
        "char label": labels,
        "list uchar uint vertex_indices": polygons,
        "list int double weights": weights,
    }
    elements = {"edge": {"list ushort int ends": polygons}, "vertex": VERTEX, "face": face}
    ply = parse_ply(write_ply(tmp_path / "a.ply", elements, order=order))
    np.testing.assert_equal(ply.vertex["z"], XYZ[:, 2].astype(np.float32))
    np.testing.assert_equal(ply.face["label"], labels)
    np.testing.assert_equal(tuple(ply.polygons), (sizes, np.concatenate(polygons)))
    np.testing.assert_equal(ply.face["weights"].values, np.concatenate(weights))


@pytest.mark.parametrize(
    "colors",
    [
        columns("float", "f_dc_0 f_dc_1 f_dc_2", (RGB / 255 - 0.5) / 0.28209479)
        | columns("float", "nx ny nz", XYZ * 0),
        columns("uchar", "diffuse_red diffuse_green diffuse_blue", RGB),
        columns("uchar", "r g b", RGB),
        columns("float", "Red Green Blue", RGB / 255),
    ],
    ids=["splat", "OpenSfM", "short", "capitals"],
)
def test_ply_names_for_colours(tmp_path, colors):
    scan = read_scan(write_ply(tmp_path / "a.ply", {"vertex": VERTEX | colors}))
    np.testing.assert_array_equal(scan.rgb, RGB)
    assert scan.normals is None


@pytest.mark.parametrize(
    ("kind", "faint", "solid"), [("float", -5, -1), ("float", 0.01, 0.3), ("uchar", 2, 80)]
)
def test_a_splats_invisible_gaussians_are_left_out(tmp_path, kind, faint, solid):
    vertex = VERTEX | columns("uchar", "red green blue", RGB)
    vertex[f"{kind} opacity"] = [faint] * 20 + [solid] * 39 + [255 if kind == "uchar" else 1]
    scan = read_scan(write_ply(tmp_path / "a.ply", {"vertex": vertex}))
    np.testing.assert_allclose(np.hstack([scan.xyz, scan.rgb]), np.hstack([XYZ, RGB])[20:], atol=1e-6)


def test_an_unused_opacity_field_hides_nothing(tmp_path):
    path = write_ply(tmp_path / "a.ply", {"vertex": VERTEX | {"float opacity": np.zeros(60)}})
    assert len(read_scan(path).xyz) == 60


def test_a_compressed_splat_gets_a_way_to_convert_it(tmp_path):
    with pytest.raises(InputError, match="SuperSplat without compression"):
        read_scan(write_ply(tmp_path / "a.ply", {"vertex": {"uint packed_position": [1, 2]}}))


def test_ply_as_pcl_writes_it_and_with_bytes_after_the_end(tmp_path):
    camera = {"float view_px": [0.5], "int viewportx": [640]}
    vertex = VERTEX | columns("uchar", "red green blue", RGB)
    path = write_ply(tmp_path / "a.ply", {"vertex": vertex, "face": {}, "camera": camera})
    for end in (b"", b"\r\n"):
        path.write_bytes(path.read_bytes() + end)
        np.testing.assert_array_equal(read_scan(path).rgb, RGB)
    path.write_bytes(path.read_bytes().replace(b"vertex 60", b"vertex 50"))
    with pytest.raises(InputError, match="more data than its header says"):
        read_scan(path)


@pytest.mark.parametrize("kind", ["ascii", "binary", "binary_compressed"])
def test_old_pcd_headers(tmp_path, kind):
    path = export(tmp_path / f"{kind}.pcd", XYZ, RGB)
    data = re.sub(rb"(COUNT|VIEWPOINT) .*\n", b"", path.read_bytes(), count=2)
    path.write_bytes(data.replace(b"VERSION 0.7", b"VERSION .5"))
    np.testing.assert_allclose(read_scan(path).xyz, XYZ, atol=1e-6)


def test_pcd_with_padding_and_fields_of_several_values(tmp_path):
    rows = np.zeros(60, [("xyz", "<f8", 3), ("gap", "u1", 4), ("bgr", "u1", 3), ("end", "u1", 13)])
    rows["xyz"], rows["bgr"] = XYZ, RGB[:, ::-1]
    header = "FIELDS x y z _ rgb _ _\nSIZE 8 8 8 1 4 1 1\nTYPE F F F U F U U\nCOUNT 1 1 1 4 1 0 12\n"
    header += "WIDTH 60\nDATA binary\n"
    (tmp_path / "a.pcd").write_bytes(header.encode() + rows.tobytes())
    scan = read_scan(tmp_path / "a.pcd")
    np.testing.assert_equal((scan.xyz, scan.rgb), (XYZ, RGB))
