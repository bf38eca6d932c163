import json
import subprocess
import sys
from dataclasses import asdict

import pytest
from tests.formats.exports import Y_UP, export
from tests.inference.detectors import read_room, save_detector

from densecap3d import load
from densecap3d.cli.main import main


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
    objects = [asdict(found) for found in load("a.ckpt").describe("room.npy", up="-y", scale=0.001)]
    entry = {"format_version": 1, "file": "room.npy", "up": [0, -1, 0], "scale": 0.001, "objects": objects}
    assert objects
    assert json.loads((tmp_path / "new/a.json").read_text()) == json.loads(json.dumps({"room": entry}))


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
@pytest.mark.parametrize("target", ["a.ckpt", "link", "scan/s.aggregation.json", "skin.png", "scan"])
def test_inputs_are_never_overwritten(tmp_path, monkeypatch, capsys, option, target):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scan").mkdir()
    for name in ("a.ckpt", "room.obj", "scan/s.aggregation.json", "skin.png"):
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("room.obj")
    with pytest.raises(SystemExit, match="2"):
        describe("room.obj", "scan", option, target)
    assert ("cannot replace" if target == "scan" else "would overwrite") in capsys.readouterr().err


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "densecap3d", "describe", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--beam-size" in done.stdout
    assert "torch" not in done.stderr
