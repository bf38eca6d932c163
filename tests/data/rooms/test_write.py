import subprocess
import sys

import numpy as np
import pytest
import trimesh
from tests.data.rooms.samples import contents

from densecap3d.data.rooms.room import NAMES
from densecap3d.data.rooms.truth import check, read_truth
from densecap3d.data.rooms.write import write_rooms
from densecap3d.formats.annotations import read_annotations
from densecap3d.formats.layout import read_split_list
from densecap3d.formats.scans import read_scan
from densecap3d.structures.errors import InputError


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rooms")
    write_rooms(folder, 10, 3)
    return folder


def test_the_scan_reader_finds_the_true_boxes(out):
    for scene_id, room in read_truth(out).items():
        scan = read_scan(out / "scannet/scans" / scene_id)
        assert scan.objects.object_id.tolist() == [item.object_id for item in room.items]
        assert [list(NAMES)[label] for label in scan.objects.label] == [item.name for item in room.items]
        np.testing.assert_allclose(scan.objects.center, [item.center for item in room.items], atol=1e-5)
        np.testing.assert_allclose(scan.objects.size, [item.size for item in room.items], atol=1e-5)
        assert (scan.normals[scan.point_object_id == len(room.items), 2] > 0.95).all()  # the floor


def test_the_mesh_file_is_unaligned_rgba(out):
    folder = out / "scannet/scans/scene0000_00"
    mesh = trimesh.load(folder / "scene0000_00_vh_clean_2.ply", process=False)
    assert (mesh.visual.vertex_colors[:, 3] == 255).all()
    np.testing.assert_allclose(mesh.vertices.min(0), 0, atol=1e-6)
    assert np.ptp(mesh.vertices - read_scan(folder).xyz, axis=0)[:2].min() > 0.1


@pytest.mark.parametrize("source", ["scanrefer", "nr3d.csv"])
def test_the_annotation_reader_finds_five_true_captions_an_object(out, source):
    rooms, notes = read_truth(out), read_annotations(out / source)
    assert len(notes) == 5 * sum(len(room.items) for room in rooms.values())
    for note in notes:
        assert list(check(" ".join(note.tokens), rooms[note.scene_id], note.object_id).values()) == [True] * 3


def test_splits_agree(out):
    for split, numbers in (("train", (0, 2, 3, 4, 5, 6, 7, 8)), ("val", (1, 9))):
        scans = [f"scene{k:04d}_00" for k in numbers]
        assert read_split_list(out / f"scannet/scannetv2_{split}.txt") == scans
        notes = read_annotations(out / f"scanrefer/ScanRefer_filtered_{split}.json")
        assert {note.scene_id for note in notes} == set(scans)


def test_a_room_depends_on_the_seed_and_not_on_the_count(out, tmp_path):
    write_rooms(tmp_path / "fewer", 2, 3)
    write_rooms(tmp_path / "other", 2, 4)
    assert contents(tmp_path / "fewer/scannet/scans").items() < contents(out / "scannet/scans").items()
    assert not contents(tmp_path / "other/scannet/scans").items() & contents(out / "scannet/scans").items()
    assert set(read_annotations(tmp_path / "fewer/nr3d.csv")) < set(read_annotations(out / "nr3d.csv"))


def test_ids_go_past_ten_thousand(tmp_path):
    write_rooms(tmp_path, 10_002, progress=lambda ids: ids[-3:])
    assert list(read_truth(tmp_path)) == ["scene9999_00", "scene10000_00", "scene10001_00"]
    assert len(read_scan(tmp_path / "scannet/scans/scene10001_00").objects) >= 5
    assert read_annotations(tmp_path / "scanrefer/ScanRefer_filtered_val.json")[0].scene_id == "scene10001_00"


def test_a_smaller_run_leaves_nothing_of_a_larger_one(out, tmp_path):
    write_rooms(tmp_path, 12, 1)
    write_rooms(tmp_path, 10, 3)
    assert contents(tmp_path) == contents(out)
    assert len(list((tmp_path / "scannet/scans").iterdir())) == 10


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "nr3d.csv", ".synth.json", "scannet/scans/scene0000_00/.mine"])
def test_files_of_others_are_never_replaced(tmp_path, name, earlier):
    if earlier:
        write_rooms(tmp_path, 2)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="nothing was replaced"):
        write_rooms(tmp_path, 3)
    assert contents(tmp_path) == before


def test_a_file_that_appears_during_the_run_is_kept(tmp_path):
    def meddle(ids):
        (tmp_path / "nr3d.csv").write_text("mine")
        return ids

    with pytest.raises(InputError, match=r"nr3d\.csv"):
        write_rooms(tmp_path, 2, progress=meddle)
    assert contents(tmp_path) == {"nr3d.csv": b"mine"}


def test_two_runs_cannot_share_a_folder(tmp_path):
    def second_run(ids):
        with pytest.raises(InputError, match="Another"):
            write_rooms(tmp_path, 3)
        return ids

    write_rooms(tmp_path, 2, progress=second_run)
    assert len(read_truth(tmp_path)) == 2


KILLED = """
import os, pathlib, sys
from densecap3d.data.rooms.write import write_rooms

def die(ids):
    yield from ids[:2]
    os._exit(9 + ("torch" in sys.modules))

write_rooms(pathlib.Path(sys.argv[1]), 5, progress=die)
"""


def test_a_killed_run_shows_no_data_and_the_next_one_clears_up(out, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == 9
    assert contents(tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
    write_rooms(tmp_path, 10, 3)
    assert contents(tmp_path) == contents(out)


def test_an_interrupted_run_keeps_the_earlier_one(tmp_path):
    def interrupt(ids):
        yield ids[0]
        raise KeyboardInterrupt

    write_rooms(tmp_path, 2)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        write_rooms(tmp_path, 3, 1, progress=interrupt)
    assert contents(tmp_path) == before
