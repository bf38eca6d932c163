"""A small file is read or refused without the memory or the work that it asks for."""

import io
import struct
import tracemalloc

import laspy
import numpy as np
import pytest
from PIL import Image
from tests.formats.exports import export, write_glb
from tests.formats.samples import GLTF_SQUARE, QUAD, RGB, XYZ, png

from densecap3d import InputError, read_scan
from densecap3d.formats import archives, text_layout
from densecap3d.formats.surfaces import Part

pytestmark = pytest.mark.usefixtures("few_surface_points")

TEXTURED = {"pbrMetallicRoughness": {"baseColorTexture": {"index": 0}}}


def copies(count):
    return {"nodes": [{"mesh": 0}] * count, "scenes": [{"nodes": list(range(count))}]}


def assert_refused_in_little_memory(path, cause):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read_scan(path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_a_pcd_field_longer_than_the_file(tmp_path, encoding):
    header = "FIELDS x y z f\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 25000000\nPOINTS 1\n"
    (tmp_path / "a.pcd").write_text(f"{header}DATA {encoding}\n1 2 3 4\n")
    assert_refused_in_little_memory(tmp_path / "a.pcd", "promises 25,000,003 values in 8 bytes")


@pytest.mark.parametrize("kind", ["cloud.las", "cloud.laz"])
def test_a_las_file_with_far_fewer_points_than_it_claims(tmp_path, kind):
    data = export(tmp_path / kind, XYZ, RGB).read_bytes()
    (tmp_path / kind).write_bytes(data[:107] + struct.pack("<I", 10**7) + data[111:])
    assert_refused_in_little_memory(tmp_path / kind, "cut short")


def test_a_laz_file_with_more_chunks_than_bytes(tmp_path):
    data = bytearray((path := export(tmp_path / "cloud.laz", XYZ, RGB)).read_bytes())
    (table,) = struct.unpack_from("<q", data, laspy.read(path).header.offset_to_point_data)
    struct.pack_into("<I", data, table + 4, 10**6)
    path.write_bytes(data)
    with pytest.raises(InputError, match="table of chunks is wrong"):
        read_scan(path)


@pytest.mark.parametrize("filler", ["(", "[", " "])
def test_a_header_of_a_million_brackets_is_no_effort(filler):
    """A pattern that starts anew at each of them would not end."""
    assert text_layout._names(f"x (m), y [m], z{filler * 10**6}, r") == ["x", "y", "z", "r"]


@pytest.mark.parametrize(
    ("primitive", "content"),
    [
        ({}, copies(90) | {"meshes": [{"primitives": [{"attributes": {"POSITION": 0}}] * 90}]}),
        ({"indices": np.arange(30_000) % 60}, copies(900)),
    ],
    ids=["many pieces", "many faces"],
)
def test_a_gltf_scene_that_multiplies_its_meshes(tmp_path, monkeypatch, primitive, content):
    monkeypatch.delattr(Part, "moved")  # nothing may be placed first
    path = write_glb(tmp_path / "a.glb", [{"POSITION": XYZ} | primitive], **content)
    assert_refused_in_little_memory(path, "repeats its meshes.*more than the limit for a file of its length")


def test_a_gltf_buffer_beside_the_file_counts_as_its_length(tmp_path, monkeypatch):
    monkeypatch.setattr("densecap3d.formats.gltf.FREE_ELEMENTS", 0)
    xyz = np.tile(XYZ, (100, 1))
    (tmp_path / "a.bin").write_bytes(xyz.astype("<f4").tobytes())
    content = {
        "buffers": [{"uri": "a.bin"}],
        "bufferViews": [{"buffer": 0, "byteLength": 72_000}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "count": 6000, "type": "VEC3"}],
    }
    assert (
        len(read_scan(write_glb(tmp_path / "a.glb", [{"POSITION": XYZ[:1], "mode": 0}], **content)).xyz)
        == 6000
    )


def test_a_blank_texture_of_a_huge_size(tmp_path):
    Image.new("1", (9000, 9000)).save(image := io.BytesIO(), "png")
    path = write_glb(tmp_path / "a.glb", [GLTF_SQUARE], image.getvalue(), materials=[TEXTURED])
    assert_refused_in_little_memory(path, "81,000,000 pixels")


@pytest.mark.parametrize("kind", ["glb", "obj"])
def test_a_texture_is_decoded_once_however_often_it_is_used(tmp_path, monkeypatch, kind):
    write_glb(tmp_path / "a.glb", [GLTF_SQUARE], png(), materials=[TEXTURED], **copies(5))
    (tmp_path / "a.png").write_bytes(png())
    (tmp_path / "a.mtl").write_text("".join(f"newmtl {name}\nmap_Kd a.png\n" for name in "mno"))
    (tmp_path / "a.obj").write_text(f"mtllib a.mtl\n{QUAD}usemtl n\nf 1/1 2/2 3/3\nusemtl o\nf 1/1 3/3 4/4\n")
    decoded, convert = [], Image.Image.convert
    monkeypatch.setattr(
        Image.Image, "convert", lambda image, mode: decoded.append(mode) or convert(image, mode)
    )
    assert read_scan(tmp_path / f"a.{kind}").rgb is not None
    assert decoded == ["RGB"]


def test_an_archive_of_bytes_that_would_be_too_large_as_doubles(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_TEXT_BYTES", 4000)
    np.savez_compressed(tmp_path / "a.npz", scan=np.zeros(1000, np.uint8))
    with pytest.raises(InputError, match="scan: 1,000 values are too many"):
        archives.read_archive(tmp_path / "a.npz", np.sum)
