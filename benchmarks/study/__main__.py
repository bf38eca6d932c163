"""The papers' ablations and our fast recipe, on rooms whose truth is known: `make study`.

Finished runs are kept and stopped ones resume, so the command can be run again at any time.
"""

import argparse
import os
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.study.rows import ABLATIONS, BOXES, DECODING, INGREDIENTS, PLANS, ROOMS, Row
from benchmarks.study.runs import JUDGED, run
from benchmarks.tables import tables

from densecap3d.data.rooms.truth import TRUTH
from densecap3d.data.rooms.write import write_rooms
from densecap3d.formats.tables import to_markdown
from densecap3d.metrics.comparable import Result
from densecap3d.metrics.corpus import METRICS
from densecap3d.metrics.detection import SIZES

PARTS = {"train": (1000, 0), "test": (2000, 1234)}  # rooms and seed; an eighth of each is held out
PLAN_POINTS = 8000  # both parts have all floor plans: the seed changes only their paint and points
BY_SIZE = [f"size_ap.ap@0.5.{size}" for size in SIZES]
STATEMENTS = ["statements.class.true", "statements.color.true"] + [
    f"statements.{kind}.{figure}"
    for kind in ("near", "far", "side")
    for figure in ("true", "chance", "count")
]
TRUE = [f"statements.{kind}.true" for kind in ("named", "near", "color")]
TABLES = {
    "ablations": (ABLATIONS, ["cider@0.5", "map@0.5", *STATEMENTS, "seconds"]),
    "rooms": (ROOMS, ["cider@0.5", "map@0.5", *BY_SIZE, "steps", "seconds"]),
    "plans": (PLANS, ["cider@0.5", "map@0.5", *BY_SIZE, "steps", "seconds"]),
    "boxes": (BOXES, [*(f"{name}@0.5" for name in (*METRICS, "distinct")), *TRUE, "seconds"]),
    "decoding": (DECODING, ["cider@0.5", "distinct@0.5", *TRUE, "seconds", "validation_seconds"]),
    "ingredients": (INGREDIENTS, ["map@0.5", *BY_SIZE, "seconds"]),
}


def write_data(kinds: set[str], args: argparse.Namespace) -> None:
    for kind in kinds:
        for part, (count, seed) in PARTS.items():
            if ((folder := args.out / kind / part) / TRUTH).exists():
                continue
            if kind == "rooms":
                write_rooms(folder, count, seed)
            else:
                colors = args.colors if kind == "colors" else None
                write_rooms(folder, seed=seed, points=PLAN_POINTS, layouts=args.layouts, colors=colors)


def train(rows: list[Row], args: argparse.Namespace) -> None:
    """Run the rows and those that they build on, each after its start."""
    needed = sorted(
        dict.fromkeys(one for row in rows for one in row.lineage()), key=lambda r: len(r.lineage())
    )
    jobs: dict[Path, Future[None]] = {}
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        for row in needed:
            for seed in range(1 if row.shared else args.seeds):
                if row.start:
                    jobs[row.start.folder(args.out, seed)].result()
                jobs[row.folder(args.out, seed)] = pool.submit(run, row, seed, args)
        for job in jobs.values():
            job.result()


def section(name: str, out: Path, seeds: int) -> str:
    """One of `TABLES` as Markdown."""
    rows, scores = TABLES[name]
    results = {row.name: [Result(row.folder(out, seed) / JUDGED) for seed in range(seeds)] for row in rows}
    return "\n".join(
        [f"## {name}\n", *(to_markdown(one._replace(digits=1)) for one in tables(results, scores))]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("study"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, on one core each")
    parser.add_argument("--layouts", type=Path, help="ScanNet's true boxes, for the real floor plans")
    parser.add_argument("--colors", type=Path, help="the real colours of those, with names.json beside them")
    parser.add_argument("--captions", type=Path, help="ScanRefer's folder, for the real floor plans")
    parser.add_argument("--only", nargs="+", choices=TABLES, help="by default all that there is data for")
    args = parser.parse_args()
    real = [args.layouts, args.colors, args.captions]
    names = args.only or [name for name in TABLES if any(real) or TABLES[name][0][0].data == "rooms"]
    rows = [row for name in names for row in TABLES[name][0]]
    kinds = {row.data for row in rows}
    if (kinds != {"rooms"} or any(real)) and not all(real):
        parser.error("the real floor plans need --layouts, --colors and --captions")
    write_data(kinds, args)
    train(rows, args)
    text = "\n".join(section(name, args.out, args.seeds) for name in names)
    (args.out / "table.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
