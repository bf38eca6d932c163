import json

from benchmarks.study.rows import ABLATIONS, INGREDIENTS, PLANS, ROOMS
from benchmarks.study.runs import JUDGED
from benchmarks.study.tables import BY_SIZE, CIDER, SECONDS, STATEMENTS, table

from densecap3d.cli.configs import expand
from densecap3d.cli.trainer import CLI

ROWS = {one for row in (*ABLATIONS, *ROOMS, *PLANS, *INGREDIENTS) for one in row.lineage()}


def test_each_row_has_its_own_folder_and_trains_its_one_phase(tmp_path):
    assert len({row.folder(tmp_path, 0) for row in ROWS}) == len(ROWS)
    for row in ROWS:
        assert CLI("fit", expand(row.arguments())).config_init["schedule"].active == [row.phase], row.name


def test_a_table_has_the_mean_and_spread_of_what_the_runs_hold(tmp_path):
    row = ROOMS[1]
    for seed, (cider, seconds) in enumerate([(10, 30), (14, None)]):
        run = {"cider@0.5": cider, "seconds": seconds, "size_ap": {"ap@0.5": {"large": 50}}}
        run["statements"] = {"far": {"count": 8, "true": 75, "chance": 40}} if seed else {}
        row.folder(tmp_path, seed).mkdir(parents=True)
        (row.folder(tmp_path, seed) / JUDGED).write_text(json.dumps(run))
    columns = SECONDS | CIDER | BY_SIZE | {kind: STATEMENTS[kind] for kind in ("far", "side")}
    cells = table([row], columns, tmp_path, range(2)).splitlines()[2].strip("| ").split(" | ")
    assert cells == [row.name, "30", "12.0 ± 2.8", "", "", "50.0 ± 0.0", "75 (40; 4)", "never said"]
