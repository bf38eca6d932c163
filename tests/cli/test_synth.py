import pytest
from tests.data.rooms.samples import contents

from densecap3d.cli.main import main
from densecap3d.data.rooms.write import write_rooms


def test_synth_writes_the_rooms_asked_for(tmp_path, capsys):
    out = tmp_path / "[red]rooms"
    main(["synth", str(out), "--scenes", "3", "--seed", "-7", "--points", "2000"])
    write_rooms(tmp_path / "expected", 3, -7, points=2000)
    assert contents(out) == contents(tmp_path / "expected")
    printed = capsys.readouterr().out
    assert "2 training and 1 validation rooms" in printed
    assert str(out / "scanrefer") in printed


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["out", "--scenes", "1"], "scenes must be from 2"),
        (["out", "--scenes", "0"], "scenes must be from 2"),
        (["out", "--scenes", "1000000000"], "100,000"),
        (["out", "--points", "10"], "points must be"),
        (["out", "--points", "1000000000"], "5,000,000"),
        (["out", "--layouts", "absent.npz"], "absent.npz"),
        (["notes.txt"], "not a folder"),
        (["."], "notes.txt was not written by"),
    ],
)
def test_a_mistake_is_one_message_and_changes_nothing(tmp_path, monkeypatch, capsys, args, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit) as stop:
        main(["synth", *args])
    assert stop.value.code == 2
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
