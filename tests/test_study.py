from benchmarks.study.__main__ import section
from benchmarks.study.rows import ABLATIONS, INGREDIENTS, PLANS, ROOMS
from benchmarks.study.runs import JUDGED

from densecap3d.cli.configs import expand
from densecap3d.cli.trainer import CLI
from densecap3d.formats.results import write_results

ROWS = {one for row in (*ABLATIONS, *ROOMS, *PLANS, *INGREDIENTS) for one in row.lineage()}


def test_each_row_has_its_own_folder_and_trains_its_one_phase(tmp_path):
    assert len({row.folder(tmp_path, 0) for row in ROWS}) == len(ROWS)
    for row in ROWS:
        assert CLI("fit", expand(row.arguments())).config_init["schedule"].active == [row.phase], row.name


def test_detection_and_captions_get_a_table_each_with_the_mean_and_spread_of_the_seeds(tmp_path):
    for row in ROOMS:
        for seed, (cider, seconds) in enumerate([(10, 30.0), (14, None)]):
            run = {"protocol": "vote2cap", "objects": 0, "map@0.5": 50.0, "steps": 876, "seconds": seconds}
            captions = {} if row.phase == "detect" else {"objects": 9, "cider@0.5": cider}
            write_results(row.folder(tmp_path, seed) / JUDGED, run | captions)
    lines = [" ".join(line.split()) for line in section("rooms", tmp_path, 2).splitlines()]
    assert "| Fast recipe, detection | 2 | 50.0 ± 0.0 | 876 | 30.0 (n = 1) |" in lines
    assert "| Fast recipe, MLE | 2 | 12.0 ± 2.8 | 50.0 ± 0.0 | 876 | 30.0 (n = 1) |" in lines
