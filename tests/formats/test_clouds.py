import io
import re
import struct
from dataclasses import replace

import laspy
import numpy as np
import pytest
import trimesh
from PIL import Image
from tests.formats.exports import KINDS, Y_UP, export, write_glb, write_ply

from densecap3d import InputError, read_scan
from densecap3d.formats import surfaces
from densecap3d.formats.mesh import read_mesh
from densecap3d.formats.ply import parse_ply


def columns(kind, names, values):
    return {
        f"{kind} {name}": column for name, column in zip(names.split(), np.transpose(values), strict=True)
    }


RNG = np.random.default_rng(0)
XYZ, RGB = RNG.uniform(0, 4, (60, 3)), RNG.integers(256, size=(60, 3), dtype=np.uint8)
FACES = np.arange(60).reshape(-1, 3)
QUAD = "v 0 0 0\nv 2 0 0\nv 2 2 0\nv 0 2 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\nusemtl m\nf 1/1 2/2 3/3 4/4\n"
UV = np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])
SQUARE = np.c_[2 * UV, np.zeros(4)]
GLTF_SQUARE = {"POSITION": SQUARE, "TEXCOORD_0": UV * (1, -1) + (0, 1), "mode": 6, "material": 0}
VERTEX = columns("float", "x y z", XYZ)
TEXELS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [9, 9, 9]]], np.uint8)


@pytest.fixture(autouse=True)
def few_surface_points(monkeypatch):
    monkeypatch.setattr(surfaces, "SURFACE_POINTS", 2000)


@pytest.fixture
def vertices_only(monkeypatch):
    monkeypatch.setattr(surfaces, "COARSE", 1)


def colored_ply(path, xyz, colors, kind):
    vertex = columns("double", "x y z", xyz) | columns(kind, "red green blue", colors)
    return write_ply(path, {"vertex": vertex}, order="text")


def png():
    Image.fromarray(TEXELS).save(file := io.BytesIO(), "png")
    return file.getvalue()


def assert_textured(scan, texels=TEXELS):
    x, y = scan.xyz[:, :2].astype(int).T
    np.testing.assert_allclose(np.bincount(2 * y + x), 500, rtol=0.2)
    np.testing.assert_array_equal(scan.rgb, texels[1 - y, x])
    assert (scan.normals == (0, 0, 1)).all()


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
    scan = read_scan(colored_ply(tmp_path / "a.PLY", xyz, RGB * float(factor), kind))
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


@pytest.mark.parametrize("kind", ["obj", "glb"])
def test_a_coarse_textured_mesh_is_sampled(tmp_path, kind):
    path = textured_quad(tmp_path)
    if kind == "glb":
        trimesh.load(path).export(path := tmp_path / "quad.glb")
    assert_textured(read_scan(path))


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


def test_ply_with_quads_triangles_and_their_colours(tmp_path):
    grid = [(x, y, 0) for y in range(3) for x in range(3)]
    polygons = [[0, 1, 4, 3], [1, 2, 5], [1, 5, 4], [3, 4, 7, 6], [4, 5, 8, 7]]
    colors = TEXELS[[1, 1, 1, 0, 0], [0, 1, 1, 0, 1]]
    face = {"list uchar int vertex_index": polygons} | columns("uchar", "red green blue", colors)
    assert_textured(
        read_scan(write_ply(tmp_path / "a.ply", {"vertex": columns("float", "x y z", grid), "face": face}))
    )


@pytest.mark.parametrize("by", ["vertex", "face"])
def test_ply_textures_and_vertex_colours_if_one_is_lost(tmp_path, by):
    colors = np.c_[100 * SQUARE[:, :2], np.zeros(4)].astype(int)
    vertex = columns("float", "x y z", SQUARE) | columns("uchar", "red green blue", colors)
    face, names = {"list uchar int vertex_indices": [[0, 1, 2, 3]]}, ["my skin.png"]
    if by == "vertex":
        vertex |= columns("float", "s t", UV)
    else:
        face, names = (
            face | {"list uchar float texcoord": [UV.ravel()], "int texnumber": [1]},
            ["black.png", *names],
        )
    Image.new("RGB", (1, 1)).save(tmp_path / "black.png")
    (tmp_path / "my skin.png").write_bytes(png())
    path = write_ply(
        tmp_path / "a.ply", {"vertex": vertex, "face": face}, [f"TextureFile {name}" for name in names]
    )
    assert_textured(read_scan(path))
    (tmp_path / "my skin.png").unlink()
    with pytest.warns(UserWarning, match="my skin.png' is not in its folder"):
        scan = read_scan(path)
    np.testing.assert_allclose(scan.rgb, 100 * scan.xyz, atol=0.51)


def test_a_texture_that_is_no_image_is_named(tmp_path):
    path = textured_quad(tmp_path)
    (tmp_path / "skin.png").write_text("version https://git-lfs")
    with pytest.warns(UserWarning, match="skin.png' is not an image"):
        assert read_scan(path).rgb is None


@pytest.mark.usefixtures("vertices_only")
def test_the_vertices_of_a_fine_mesh_take_their_texels(tmp_path):
    scan = read_scan(textured_quad(tmp_path))
    x, y = (scan.xyz[:, :2] // 2).astype(int).T
    np.testing.assert_array_equal(scan.rgb, TEXELS[1 - y, x])


def test_obj_indices_count_back_from_the_vertices_so_far(tmp_path):
    path = textured_quad(tmp_path)
    first = QUAD.replace("1/1 2/2 3/3 4/4", "-4/-4 -3/-3 -2/-2 -1/-1")
    path.write_text("mtllib quad.mtl\n" + first + "v 5 5 5\nv 6 5 5\nvt 0.5 0.5\n")
    assert_textured(read_scan(path))


def test_obj_faces_without_a_material_are_grey(tmp_path):
    (tmp_path / "a.mtl").write_text("newmtl red\nKd 1 0 0\n")
    (tmp_path / "a.obj").write_text("mtllib a.mtl\n" + QUAD + "v 0 0 2\nusemtl red\nf 1 2 5\n")
    scan = read_scan(tmp_path / "a.obj")
    np.testing.assert_array_equal(scan.rgb, np.where(scan.xyz[:, 2:] > 0, (255, 0, 0), surfaces.GREY))


def test_obj_materials_without_textures(tmp_path):
    (tmp_path / "a.mtl").write_text("newmtl m\nKd 1 0 0\nnewmtl n\nKd 0 0.2 1\n")
    (tmp_path / "a.obj").write_text("mtllib a.mtl\n" + QUAD + "v 0 0 2\nusemtl n\nf 1 2 5\n")
    scan = read_scan(tmp_path / "a.obj")
    np.testing.assert_array_equal(scan.rgb, np.where(scan.xyz[:, 2:] > 0, (0, 51, 255), (255, 0, 0)))


@pytest.mark.usefixtures("vertices_only")
@pytest.mark.parametrize("kind", ["stl", "stl_ascii", "gltf", "embedded gltf"])
def test_stl_and_gltf(tmp_path, kind):
    mesh, path = trimesh.Trimesh(XYZ, FACES), tmp_path / ("a.stl" if "stl" in kind else "model.gltf")
    mesh.export(path, kind.split()[-1], **({"embed_buffers": True} if "embedded" in kind else {}))
    np.testing.assert_allclose(np.sort(read_scan(path).xyz, 0), np.sort(XYZ, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("colors", "factor"),
    [
        (np.array([0.2158, 0.0513, 1]), None),
        (np.array([14146, 3360, 65535, 65535], np.uint16), None),
        (None, [0.2158, 0.0513, 1, 1]),
        (np.array([0.4316, 0.1026, 1]), [0.5, 0.5, 1, 1]),
    ],
)
def test_gltf_colours_are_linear(tmp_path, colors, factor):
    grey = GLTF_SQUARE | ({} if colors is None else {"COLOR_0": np.tile(colors, (4, 1))})
    black = {"POSITION": SQUARE + 1, "COLOR_0": 0 * SQUARE, "mode": 0}
    material = {"pbrMetallicRoughness": {"baseColorFactor": factor}} if factor else {}
    scan = read_scan(write_glb(tmp_path / "a.glb", [grey, black], materials=[material]))
    np.testing.assert_array_equal(scan.rgb, (scan.xyz[:, 2:] == 0) * (128, 64, 255))


def textured(transform=None, **more):
    mapping = {"index": 0, "extensions": {"KHR_texture_transform": transform or {}}}
    return {"pbrMetallicRoughness": {"baseColorTexture": mapping, **more}}


@pytest.mark.parametrize(
    ("material", "texels"),
    [
        ({"extensions": {"KHR_materials_pbrSpecularGlossiness": {"diffuseTexture": {"index": 0}}}}, TEXELS),
        (textured(baseColorFactor=[0.2158, 0, 1, 1]), [[[128, 0, 0], [0, 0, 0]], [[0, 0, 255], [2, 0, 9]]]),
        (textured({"scale": [1, 0.5], "offset": [0.5, 0]}), TEXELS[[0, 0], ::-1]),
        (textured({"rotation": np.pi / 2, "offset": [0, 1]}), np.rot90(TEXELS, -1)),
        (textured({"texCoord": 1}), TEXELS[::-1]),
    ],
)
def test_gltf_textures(tmp_path, material, texels):
    required = list(material.get("extensions", ["KHR_texture_transform"]))
    square = GLTF_SQUARE | {"TEXCOORD_1": UV}
    path = write_glb(tmp_path / "a.glb", [square], png(), materials=[material], extensionsRequired=required)
    assert_textured(read_scan(path), np.array(texels))


def test_gltf_strips_and_turned_nodes(tmp_path):
    strip = GLTF_SQUARE | {"POSITION": SQUARE @ Y_UP.T / 2 - (1, 0, 0), "mode": 5, "indices": [0, 1, 3, 2]}
    parent = {"rotation": [0.5**0.5, 0, 0, 0.5**0.5], "scale": [2, 2, 2], "children": [1]}
    nodes = [parent, {"translation": [1, 0, 0], "mesh": 0}]
    scan = read_scan(write_glb(tmp_path / "a.glb", [strip], png(), materials=[textured()], nodes=nodes))
    assert_textured(replace(scan, normals=scan.normals.round(6)))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"extensionsRequired": ["KHR_draco_mesh_compression"]}, "without compression"),
        ({"extensionsRequired": ["KHR_texture_basisu"]}, "needs the extension KHR_texture_basisu"),
        ({"accessors": [{"count": 10**12}]}, "more than the limit"),
        ({"accessors": [{"count": 60, "sparse": {}}]}, "sparse"),
        ({"buffers": [{"uri": "../other.bin"}]}, r"other\.bin' is not in its folder"),
        ({"nodes": [{"children": [0]}]}, "two parents"),
    ],
)
def test_gltf_refusals(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        read_scan(write_glb(tmp_path / "a.glb", [{"POSITION": XYZ}], **changes))


@pytest.mark.parametrize("kind", ["ascii", "binary", "binary_compressed"])
def test_old_pcd_headers(tmp_path, kind):
    path = export(tmp_path / f"{kind}.pcd", XYZ, RGB)
    data = re.sub(rb"(COUNT|VIEWPOINT) .*\n", b"", path.read_bytes(), count=2)
    path.write_bytes(data.replace(b"VERSION 0.7", b"VERSION .5"))
    np.testing.assert_allclose(read_scan(path).xyz, XYZ, atol=1e-6)


def test_pcd_with_padding_and_fields_of_several_values(tmp_path):
    rows = np.zeros(60, [("xyz", "<f8", 3), ("gap", "u1", 4), ("bgr", "u1", 3), ("end", "u1", 13)])
    rows["xyz"], rows["bgr"] = XYZ, RGB[:, ::-1]
    header = "FIELDS x y z _ rgb _\nSIZE 8 8 8 1 4 1\nTYPE F F F U F U\nCOUNT 1 1 1 4 1 12\n"
    header += "WIDTH 60\nDATA binary\n"
    (tmp_path / "a.pcd").write_bytes(header.encode() + rows.tobytes())
    scan = read_scan(tmp_path / "a.pcd")
    np.testing.assert_equal((scan.xyz, scan.rgb), (XYZ, RGB))
