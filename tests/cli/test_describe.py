import csv
import gc
import json
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from tests.formats.exports import Y_UP, export
from tests.inference.detectors import read_room, save_detector

from densecap3d import InputError, load
from densecap3d.cli.main import main
from densecap3d.cli.outputs import check_output
from densecap3d.formats.results import write_results
from densecap3d.inference.model import Model

TILT = Rotation.from_euler("x", 20, degrees=True).as_matrix()


@pytest.fixture
def room(rooms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_detector(tmp_path / "a.ckpt")
    return read_room(rooms)


def describe(*args):
    main(["describe", "--ckpt", "a.ckpt", *args])


def test_the_json_holds_what_python_gives(room, tmp_path):
    export(tmp_path / "room.npy", room.xyz @ Y_UP * 1000, room.rgb)
    describe("room.npy", "--up", "-y", "--scale", "0.001", "--out", "new/a.json")
    one = load("a.ckpt").describe("room.npy", up="-y", scale=0.001)
    keys = "label", "score", "center", "size", "yaw", "caption", "corners"
    objects = [{key: getattr(found, key) for key in keys} for found in one]
    entry = {"format_version": 1, "file": "room.npy", "up": [0, -1, 0], "scale": 0.001, "objects": objects}
    entry |= {"frame": "file", "assumed": "", "notes": [], "hidden": one.hidden, "axes": one.axes.tolist()}
    assert objects
    written = json.loads((tmp_path / "new/a.json").read_text())
    del written["room"]["checksum"]
    assert written == json.loads(json.dumps({"room": entry}))


@pytest.fixture
def captioned(monkeypatch):
    """Makes every caption this hostile one."""
    describe = Model.describe

    def with_captions(*args, **options):
        one = describe(*args, **options)
        return replace(one, objects=[replace(found, caption="=1 , é\x1b[2J . it 's red") for found in one])

    monkeypatch.setattr(Model, "describe", with_captions)


def test_people_get_sentences_and_text_stays_text(room, captioned, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    export(tmp_path / "@\x1b[31m.npy", room.xyz, room.rgb)
    describe("@\x1b[31m.npy", "--out", "a.json")
    with pytest.raises(SystemExit):
        describe("@\x1b[31m.npy", "\x1b[31m.ply", "--out", "a.csv")
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out + printed.err
    assert "=1, é\\x1b[2J. It's red." in printed.out
    assert "Assumed: z is up, lengths are in metres." in printed.out
    objects = json.loads(Path("a.json").read_text())["@\x1b[31m"]["objects"]
    assert objects[0]["caption"] == "=1 , é\x1b[2J . it 's red"
    rows = list(csv.DictReader(Path("a.csv").read_text("utf-8-sig").splitlines()))
    assert {(row["scan"], row["sentence"]) for row in rows} == {("'@\\x1b[31m", "'=1, é\\x1b[2J. It's red.")}
    for name in ("center", "size"):
        columns = [[float(row[f"{name}_{axis}"]) for axis in "xyz"] for row in rows]
        np.testing.assert_allclose(columns, [found[name] for found in objects], atol=1e-6)


@pytest.mark.parametrize(("name", "turn"), [("cloud.ply", Y_UP), ("cloud.glb", np.eye(3))])
def test_the_glb_lies_over_the_scan_once_blender_has_turned_it(room, captioned, name, turn):
    trimesh.PointCloud(room.xyz @ (turn.T @ Y_UP @ TILT).T + 40, room.rgb).export(name)
    for out in ("a.json", "a.glb"):
        describe(name, "--up", "z" if name.endswith("ply") else "y", "--out", out)
    objects = json.loads(Path("a.json").read_text())["cloud"]["objects"]
    scene = trimesh.load("a.glb")
    boxes = [scene.graph[node] for node in scene.graph.nodes_geometry]
    drawn = np.vstack([trimesh.transform_points(scene.geometry[key].vertices, move) for move, key in boxes])
    corners = np.vstack([found["corners"] for found in objects]) @ turn.T
    assert len(boxes) == len(objects) > 0
    assert np.linalg.norm(drawn[:, None] - corners, axis=2).min(0).max() < 1e-4
    assert all("It's red." in node for node in scene.graph.nodes_geometry)


def test_min_score_and_an_estimated_scale(room, tmp_path, capsys):
    export(tmp_path / "room.npy", room.xyz / 7, room.rgb)
    describe("room.npy", "--scale", "auto", "--min-score", "1", "--out", "a.json")
    entry = json.loads(Path("a.json").read_text())["room"]
    assert (entry["objects"], entry["scale"]) == ([], pytest.approx(7, rel=0.35))
    printed = capsys.readouterr().out
    assert "a unit is about" in printed
    assert entry["hidden"] > 0 and f"low scores: {entry['hidden']} more" in printed


def test_scans_are_let_go_unless_the_page_needs_them(room, tmp_path, monkeypatch):
    prepare, points, alive = Model.prepare, [], []

    def spy(*args, **options):
        gc.collect()
        alive.append(sum(xyz() is not None for xyz in points))
        prepared = prepare(*args, **options)
        points.append(weakref.ref(prepared.scan.xyz))
        return prepared

    monkeypatch.setattr(Model, "prepare", spy)
    describe(
        *(str(export(tmp_path / f"{name}.npy", room.xyz, room.rgb)) for name in "abc"), "--out", "a.json"
    )
    assert alive == [0, 0, 0]


def test_no_result_is_lost(room, tmp_path, capsys):
    for name in ("[red].npy", "[red].las"):
        export(tmp_path / name, room.xyz, room.rgb)
    (tmp_path / "bad.ply").write_text("ply")
    with pytest.raises(SystemExit, match="2"):
        describe("bad.ply", "[red].npy", "missing.obj", "[red].las", "--out", "a.json", "--html", "a.html")
    assert list(json.loads((tmp_path / "a.json").read_text())) == ["[red].npy", "[red].las"]
    assert "[red].las" in (tmp_path / "a.html").read_text()
    printed = capsys.readouterr()
    assert "[red].npy: " in printed.out
    assert all(text in printed.err for text in ("bad.ply: not a PLY", "missing.obj: no such", "2 of 4"))


@pytest.mark.parametrize("option", ["--out", "--html"])
@pytest.mark.parametrize(
    ("target", "cause"),
    [
        *[(name, "overwrite an input") for name in ("a.ckpt", "link.glb")],
        *[(name, "no earlier output") for name in ("b.ckpt", "s.json", "b.glb", "b.csv", "b.html", "b.png")],
        *[(name, "the ending chooses") for name in ("boxes.ply", "o.txt", "o")],
        ("scan", "cannot replace"),
    ],
)
def test_other_files_and_endings_are_refused_first(tmp_path, monkeypatch, capsys, option, target, cause):
    monkeypatch.chdir(tmp_path)
    Path("scan").mkdir()
    for name in ("a.ckpt", "room.obj", "b.ckpt", "s.json", "b.csv", "b.html", "b.png"):
        Path(name).write_text('{"mine": "densecap3d"}')
    trimesh.creation.box().export("b.glb")
    Path("link.glb").symlink_to("room.obj")
    with pytest.raises(SystemExit, match="2"):
        describe("room.obj", "scan", option, target)
    assert cause in capsys.readouterr().err


def test_only_an_earlier_output_of_the_same_kind_is_replaced(room, tmp_path, capsys):
    for name in ("first", "second"):
        export(tmp_path / f"{name}.npy", room.xyz, room.rgb)
        for args in (["--out", "a.json", "--html", "a.html"], ["--out", "a.CSV"], ["--out", "a.glb"]):
            describe(f"{name}.npy", *args)
    assert all(b"second" in Path(name).read_bytes() for name in ("a.json", "a.html", "a.CSV", "a.glb"))
    write_results(Path("scores.json"), {"predictions": "p.zip", "data_fingerprint": "0"})
    write_results(Path("results.json"), {"data_fingerprint": "0"})
    check_output(Path("scores.json"), [])
    for name in ("a.json", "results.json"):
        with pytest.raises(InputError, match="no earlier output"):
            check_output(Path(name), [])
    with pytest.raises(SystemExit, match="2"):
        describe("first.npy", "--out", "scores.json")


@pytest.mark.parametrize("out", ["a.json", "a.csv", "a.glb"])
def test_an_edited_output_is_never_replaced(room, tmp_path, capsys, monkeypatch, out):
    export(tmp_path / "room.npy", room.xyz, room.rgb)
    describe("room.npy", "--out", out)
    written = Path(out).read_bytes()
    label = load("a.ckpt").describe("room.npy")[0].label
    edited = written.replace(label.encode(), label.upper().encode(), 1)

    def edit_meanwhile(*_):
        Path(out).write_bytes(edited)

    monkeypatch.setattr("densecap3d.cli.describe._print_table", edit_meanwhile)
    for _ in ("during the work", "before it"):
        with pytest.raises(SystemExit, match="2"):
            describe("room.npy", "--out", out)
        assert "edited since" in capsys.readouterr().err
        assert Path(out).read_bytes() == edited != written


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "densecap3d", "describe", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--beam-size" in done.stdout
    assert "torch" not in done.stderr
