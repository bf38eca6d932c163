import numpy as np
import pytest

from densecap3d import InputError
from densecap3d.formats.clouds import read_cloud

RNG = np.random.default_rng(0)
XYZ, LABELS = RNG.uniform(-4, 4, (60, 3)).round(3), RNG.integers(20, size=(60, 1))
RGB = RNG.integers(20, 236, (60, 1)) + RNG.integers(-20, 20, (60, 3))  # dull, as rooms are
NOISE = RNG.integers(256, size=(60, 4))
UNIT = XYZ / np.linalg.norm(XYZ, axis=1, keepdims=True)


def lines(*columns, between=" "):
    return "".join(between.join(f"{value:g}" for value in row) + "\n" for row in np.hstack(columns))


def assert_read(path, rgb=RGB, normals=None):
    scan = read_cloud(path)
    np.testing.assert_allclose(scan.xyz, XYZ, atol=1e-6)
    np.testing.assert_equal(scan.rgb, rgb)
    assert scan.normals is None if normals is None else np.allclose(scan.normals, normals, atol=1e-5)


@pytest.mark.parametrize("ending", ["npy", "txt"])
@pytest.mark.parametrize(
    ("columns", "rgb", "normals"),
    [
        ([], None, None),
        ([LABELS, LABELS], None, None),
        ([UNIT], None, UNIT),
        ([RGB / 255], RGB, None),
        ([RGB / 127.5 - 1], RGB, None),
        ([NOISE], NOISE[:, :3], None),
        ([RGB, LABELS, LABELS], RGB, None),
        ([NOISE[:, :1], RGB], RGB, None),
        ([NOISE[:, :1] - 2048, RGB, UNIT], RGB, UNIT),
        ([RGB, UNIT], RGB, UNIT),
        ([RGB / 255, LABELS, UNIT], RGB, UNIT),
        ([UNIT, RGB], RGB, UNIT),
    ],
)
def test_columns_without_names(tmp_path, ending, columns, rgb, normals):
    np.save(tmp_path / "a.npy", np.hstack([XYZ, *columns]))
    (tmp_path / "a.txt").write_text(lines(XYZ, *columns))
    assert_read(tmp_path / f"a.{ending}", rgb, normals)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (XYZ.T, "a row of numbers per point"),
        (XYZ * np.nan, "no points with finite"),
        (np.hstack([XYZ, -XYZ]), "neither colours nor normals"),
        (np.hstack([XYZ, UNIT / 2]), "neither colours nor normals"),
        (XYZ.astype(object), "not a .npy file"),
    ],
)
def test_bad_arrays(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=cause):
        read_cloud(tmp_path / "a.npy")


def beside(template, rows):
    """Each row in a template of its number, itself and a class."""
    classes = ["floor", "office chair", "wall", "", "table"]
    return "".join(template.format(i, row, classes[i % 5]) + "\n" for i, row in enumerate(rows.splitlines()))


COUNTER = np.arange(60)[:, None]
TEXTS = {
    "CloudCompare": "//X Y Z Scalar_field B G R\n60\n" + lines(XYZ, LABELS, RGB[:, ::-1]),
    "units": "Küche, 2nd floor\n\nX (m), Y (m), Z (m), Red, Green, Blue\n" + lines(XYZ, RGB, between=", "),
    "decimal commas": "x;y;z;r;g;b;\n" + lines(XYZ, RGB, between=";").replace(".", ",") + ";;;;;\n",
    "quoted": ('"' + lines(XYZ, RGB, between='","').replace("\n", '"\n"')[:-1]).replace(".", ","),
    "tabs": "# a scan\n" + lines(XYZ, RGB, between="\t").replace(".", ","),
    "pandas": ",x,y,z,r,g,b\n" + lines(COUNTER, XYZ, RGB, between=","),
    "numbered columns": "0,1,2,3,4,5\n" + lines(XYZ, RGB / 255, between=","),
    "numbered rows": lines(COUNTER + 1, XYZ, RGB),
    "numbered rows and columns": ",0,1,2,3,4,5\n" + lines(COUNTER, XYZ, RGB, between=","),
    "ids with gaps": lines(3 * COUNTER + 1001, XYZ, RGB, between=","),
    "ids in no order": lines(RNG.permutation(COUNTER), XYZ, RGB),
    "ids with letters": beside("P{0} {1}", lines(XYZ, RGB)),
    "a title with numbers": "Origin 0 0 0\n" + lines(XYZ, RGB),
    "classes last": "x,y,z,red,green,blue,class\n" + beside("{1},{2}", lines(XYZ, RGB, between=",")),
    "classes first": "class;x;y;z;r;g;b\n" + beside("{2};{1}", lines(XYZ, RGB, between=";")),
    "classes between tabs": "class\tx\ty\tz\tr\tg\tb\n" + beside("{2}\t{1}", lines(XYZ, RGB, between="\t")),
    "quoted classes": "class,x,y,z,r,g,b\n" + beside('"{2}, old",{1}', lines(XYZ, RGB, between=",")),
    "classes without a header": beside("{1} {2}", lines(XYZ, RGB)),
    "times": "time,x,y,z,r,g,b\n" + beside("2024-05-01 10:00:{0},{1}", lines(XYZ, RGB, between=",")),
    "missing points": "x,y,z,r,g,b\n,,,1,2,3\nNA,NA,NA,1,2,3\n" + lines(XYZ, RGB, between=","),
    "COLMAP": "# POINT3D_ID, X, Y, Z, R, G, B, ERROR, TRACK[] as (IMAGE_ID, POINT2D_IDX)\n"
    + "# Number of points: 60, mean track length: 3.5\n"
    + "".join(
        f"{row} 0.5{' 1 20' * (2 + i % 4)}\n" for i, row in enumerate(lines(COUNTER, XYZ, RGB).splitlines())
    ),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_text_as_programs_write_it(tmp_path, kind):
    (tmp_path / "a.csv").write_text(TEXTS[kind], encoding="utf-8-sig", newline="\r\n")
    assert_read(tmp_path / "a.csv")


def test_whole_millimetres_are_not_taken_for_ids(tmp_path):
    xyz = np.rint(XYZ[XYZ[:, 0].argsort()] * 10) * 100
    (tmp_path / "a.txt").write_text(lines(xyz, RGB))
    np.testing.assert_equal(read_cloud(tmp_path / "a.txt").xyz, xyz)


@pytest.mark.parametrize("between", [" ", ","])
def test_one_bad_byte_anywhere_in_a_row_loses_that_row_with_a_warning(tmp_path, between):
    rows = lines(XYZ, RGB, between=between).splitlines(keepends=True)
    for place in range(len(rows[30]) - 1):
        damaged = rows[30][:place] + "\x10" + rows[30][place + 1 :]
        (tmp_path / "a.txt").write_text("".join([*rows[:30], damaged, *rows[31:]]))
        with pytest.warns(UserWarning, match=r"a\.txt: left out 1 of 60 rows: line 31 has"):
            scan = read_cloud(tmp_path / "a.txt")
        np.testing.assert_equal(np.hstack([scan.xyz, scan.rgb]), np.delete(np.hstack([XYZ, RGB]), 30, axis=0))


def test_pts_from_two_positions(tmp_path):
    (tmp_path / "a.pts").write_text(
        "25\n" + lines(XYZ[:25], NOISE[:25]) + "35\n" + lines(XYZ[25:], NOISE[25:])
    )
    assert_read(tmp_path / "a.pts", NOISE[:, 1:])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("61\n" + lines(XYZ), "60 of 61 points"),
        (lines(XYZ, RGB)[:-9], "cut short: line 60 has 4 cells in place of 6"),
        (lines(XYZ).replace("\n", "m\n"), "no rows of numbers"),
        (lines(XYZ + 1000, RGB, between=";").replace("100", "1,00"), "too many rows.*line 1 has '1,001.1'"),
        (beside("1,0{0:02} {1}", lines(XYZ)), "line 1 has '1,000' in place of a number"),
        (beside("1 0{0:02};{1}", lines(XYZ, between=";")), "line 1 has '1 000' in place of a number"),
        ("x,y,z,r,g,b\n" + lines(XYZ, between=","), "3 numbers a row, under 6 names"),
        ("x y z\n" + lines(XYZ[:9]) + "1 2\n" * 2, "too many rows cannot be read: line 11"),
        ("x y z r g b\n" + lines(XYZ, LABELS, RGB), "7 numbers a row, under 6 names"),
        ("scene0000_00\nscene0001_00\n", "no rows of numbers"),
    ],
    ids=range(10),
)
def test_bad_text(tmp_path, text, cause):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(InputError, match=f"a.txt: .*{cause}"):
        read_cloud(tmp_path / "a.txt")


def test_bin_has_six_columns(tmp_path):
    for colors in (RGB, RGB / 255):
        np.hstack([XYZ, colors]).astype(np.float32).tofile(tmp_path / "a.bin")
        assert_read(tmp_path / "a.bin")
    for columns in ([], [LABELS], [RGB, UNIT]):
        np.hstack([abs(XYZ), *columns]).astype(np.float32).tofile(tmp_path / "a.bin")
        with pytest.raises(InputError, match="not float32 rows of x, y, z, r, g, b"):
            read_cloud(tmp_path / "a.bin")


def test_a_pointcept_folder(tmp_path):
    (folder := tmp_path / "room.v2").mkdir()
    for name, values in {"coord": XYZ, "color": RGB.astype(np.uint8), "normal": UNIT}.items():
        np.save(folder / name, values)
    for path in (folder, folder / "coord.npy"):
        assert_read(path, RGB, UNIT)
        assert read_cloud(path).name == "room.v2"
    np.save(folder / "color", RGB[1:])
    with pytest.raises(InputError, match=r"color\.npy: has shape \(59, 3\)"):
        read_cloud(folder)
