from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image
from tests.formats.exports import Y_UP, write_glb, write_ply
from tests.formats.samples import (
    FACES,
    GLTF_SQUARE,
    QUAD,
    RGB,
    SQUARE,
    TEXELS,
    UV,
    XYZ,
    assert_textured,
    columns,
    png,
    textured_quad,
)

from densecap3d import InputError, read_scan
from densecap3d.formats import surfaces

pytestmark = pytest.mark.usefixtures("few_surface_points")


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


@pytest.mark.parametrize(
    ("sampler", "texels"),
    [
        ({}, TEXELS),
        ({"wrapS": 33071}, TEXELS[:, [1, 1]]),
        ({"wrapT": 33071}, TEXELS[[1, 1]]),
        ({"wrapS": 33648}, TEXELS[:, ::-1]),
        ({"wrapS": 33071, "wrapT": 33071}, TEXELS[[1, 1]][:, [1, 1]]),
    ],
    ids=["repeated", "clamped across", "clamped down", "mirrored", "one colour"],
)
def test_gltf_textures_beyond_their_edge(tmp_path, sampler, texels):
    content = {"samplers": [sampler], "textures": [{"source": 0, "sampler": 0}]}
    path = write_glb(
        tmp_path / "a.glb", [GLTF_SQUARE], png(), materials=[textured({"offset": [1, 1]})], **content
    )
    assert_textured(read_scan(path), texels)


@pytest.mark.parametrize("base", [{"baseColorFactor": [0, 0, 0, 1]}, {}])
def test_gltf_colours_that_are_only_emitted(tmp_path, base):
    material = {"pbrMetallicRoughness": base, "emissiveFactor": [1, 1, 1], "emissiveTexture": {"index": 0}}
    assert_textured(read_scan(write_glb(tmp_path / "a.glb", [GLTF_SQUARE], png(), materials=[material])))


def test_gltf_base_colours_win_over_a_glow(tmp_path):
    material = textured() | {"emissiveFactor": [1, 0, 0], "emissiveTexture": {"index": 0}}
    assert_textured(read_scan(write_glb(tmp_path / "a.glb", [GLTF_SQUARE], png(), materials=[material])))


@pytest.mark.parametrize(
    "content",
    [
        {
            "scenes": [],
            "nodes": [{"mesh": 0, "translation": [5, 0, 0]}, {"children": [0], "translation": [-5, 0, 0]}],
        },
        {"scenes": [], "nodes": []},
        {},
    ],
    ids=["no scenes", "no nodes", "a scene"],
)
def test_gltf_without_its_optional_parts(tmp_path, content):
    primitives = [GLTF_SQUARE, {"TEXCOORD_0": UV}]  # the second has no positions
    assert_textured(
        read_scan(write_glb(tmp_path / "a.glb", primitives, png(), materials=[textured()], **content))
    )


def test_a_gltf_texture_without_an_image_gives_no_colours(tmp_path):
    scan = read_scan(write_glb(tmp_path / "a.glb", [GLTF_SQUARE], materials=[textured()], textures=[{}]))
    assert scan.rgb is None
    np.testing.assert_allclose(np.ptp(scan.xyz, axis=0), (2, 2, 0), atol=0.05)


def test_a_reconstruction_that_trimesh_wrote_is_its_cloud_in_its_colours(tmp_path):
    xyz, rgb = np.tile(XYZ, (4, 1)), np.tile(RGB, (4, 1))
    trimesh.Scene([trimesh.PointCloud(xyz, rgb), trimesh.creation.box()]).export(tmp_path / "a.glb")
    with pytest.warns(UserWarning, match="cloud of 240 points without the 12 triangles"):
        scan = read_scan(tmp_path / "a.glb")
    np.testing.assert_allclose(np.hstack([scan.xyz, scan.rgb]), np.hstack([xyz, rgb]), atol=1e-6)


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
        ({"nodes": [{"mesh": 0, "extensions": {"EXT_mesh_gpu_instancing": {}}}]}, "EXT_mesh_gpu_instancing"),
    ],
)
def test_gltf_refusals(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        read_scan(write_glb(tmp_path / "a.glb", [{"POSITION": XYZ}], **changes))
