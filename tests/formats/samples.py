"""Small clouds and textured meshes."""

import io

import numpy as np
from PIL import Image
from tests.formats.exports import write_ply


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
