import json

import numpy as np
import pytest
from benchmarks.study.__main__ import TABLES, section
from benchmarks.study.rows import ROOMS
from benchmarks.study.runs import JUDGED
from benchmarks.study.truth import COMMON, Truth

from densecap3d.cli.configs import expand
from densecap3d.cli.trainer import CLI
from densecap3d.formats.results import write_results

ROWS = {one for rows, _ in TABLES.values() for row in rows for one in row.lineage()}


def test_each_row_has_its_own_folder_and_trains_its_one_phase(tmp_path):
    assert len({row.folder(tmp_path, 0) for row in ROWS}) == len(ROWS)
    for row in (row for row in ROWS if row.phase):
        assert [*CLI("fit", expand(row.arguments())).config_init["schedule"].active] == [row.phase], row.name


def test_detection_and_captions_get_a_table_each_with_the_mean_and_spread_of_the_seeds(tmp_path):
    for row in ROOMS:
        for seed, (cider, seconds) in enumerate([(10, 30.0), (14, None)]):
            run = {"protocol": "vote2cap", "objects": 0, "map@0.5": 50.0, "steps": 876, "seconds": seconds}
            captions = {} if row.phase == "detect" else {"objects": 9, "cider@0.5": cider}
            write_results(row.folder(tmp_path, seed) / JUDGED, run | captions)
    lines = [" ".join(line.split()) for line in section("rooms", tmp_path, 2).splitlines()]
    assert "| Fast recipe, detection | 2 | 50.0 ± 0.0 | 876 | 30.0 (n = 1) |" in lines
    assert "| Fast recipe, MLE | 2 | 12.0 ± 2.8 | 50.0 ± 0.0 | 876 | 30.0 (n = 1) |" in lines


@pytest.mark.parametrize(
    ("caption", "named", "near", "color"),
    [
        ("a grey sofa . the couch is by the coffee table", [True], [True], [True]),
        ("a red table lamp by the wall , a table and doors", [False], [True, False], [False]),
        ("it is big", [False], [], []),
    ],
)
def test_statements_about_a_real_room_are_checked_by_names_boxes_and_references(
    tmp_path, caption, named, near, color
):
    names = {"room": ["wall", "couch", "coffee table", "door"], "other": ["table", "door", "lamp"] * COMMON}
    (tmp_path / "names.json").write_text(json.dumps(names))
    boxes = [[x, 0, 0, 1, 1, 1, 39, object_id] for object_id, x in ((1, 0), (2, 1.9), (3, -2.1))]
    np.savez(tmp_path / "boxes.npz", room=np.array(boxes))
    references = {("room", 1): [("a", "gray", "couch", "by", "a", "red", "table"), ("a", "couch")]}
    truth = Truth(tmp_path / "boxes.npz", tmp_path / "names.json", references)
    assert truth.check(("room", 1), caption.split()) == {"named": named, "near": near, "color": color}
