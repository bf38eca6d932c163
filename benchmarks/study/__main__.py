"""The papers' ablations on generated rooms, where every statement can be checked: `make study`.

Finished runs are kept and stopped ones resume, so the command can be run again at any time.
"""

import argparse
import json
import logging
import os
import re
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import torch

from densecap3d.cli.configs import expand
from densecap3d.cli.trainer import parse
from densecap3d.data.rooms.truth import chance, check, read_truth
from densecap3d.data.rooms.write import write_rooms
from densecap3d.formats.results import write_results
from densecap3d.metrics import Report

ROOMS = {"train": (1000, 0), "test": (2000, 1234)}  # rooms and seed; an eighth of each is held out
SCORES = ("cider@0.5", "map@0.5")
KINDS = ("class", "color", "near", "far", "side")


class Row(NamedTuple):
    """A run on top of a demo config. It starts from the weights of another row, or of a shared detector."""

    model: str
    start: str | None
    phase: str
    epochs: int
    args: tuple[str, ...] = ()


DETECTORS = {
    "BiCA's detector": Row("bica", None, "detect", 5),
    "Vote2Cap-DETR's detector": Row("bica", None, "detect", 5, ("--config=vote2cap",)),
    "VoteNet": Row("spacap3d", None, "detect", 6),
}
FROZEN = "--schedule.mle.frozen=[detector]"
PAPER = FROZEN, "--model.network.local_objects=0", "--model.network.local_tokens=32"
COLOR = "--model.features.color=true", "--model.features.normal=true"  # the paper ablates without them
ROWS = {
    **{
        f"SpaCap3D, captions a scene: {count}": Row(
            "spacap3d", "VoteNet", "mle", 2, (f"--schedule.mle.captions={count}",)
        )
        for count in (1, "per_object", "all")
    },
    **{
        f"SpaCap3D {name.upper()}": Row(
            "spacap3d", "VoteNet", "mle", 4, (f"--config=ablations/spacap3d-{name}", *COLOR, FROZEN)
        )
        for name in "abcd"
    },
    "Vote2Cap-DETR": Row("bica", "Vote2Cap-DETR's detector", "mle", 4, ("--config=vote2cap", *PAPER)),
    **{
        f"BiCA, {name}": Row("bica", "BiCA's detector", "mle", 4, (f"--config=ablations/bica-{name}", *PAPER))
        for name in ("instance", "knn", "o4c", "o4c-c4o")
    },
    "BiCA with object tokens": Row("bica", "BiCA's detector", "mle", 4, (FROZEN,)),
    "Object tokens, 10 epochs": Row("bica", "BiCA's detector", "mle", 10, (FROZEN,)),
    "The same, mirrored": Row(
        "bica",
        "BiCA's detector",
        "mle",
        10,
        (FROZEN, "--schedule.mle.augmentation={mirror: true, quarter_turns: false}"),
    ),
    "Object tokens, then SCST": Row("bica", "Object tokens, 10 epochs", "scst", 1),
}


def folder_of(out: Path, name: str, seed: int) -> Path:
    return out / "runs" / re.sub(r"\W+", "-", name.lower()) / f"seed-{0 if name in DETECTORS else seed}"


def best_of(out: Path, name: str, seed: int) -> Path:
    return max(
        folder_of(out, name, seed).glob(f"run-*/checkpoints/best-{(DETECTORS | ROWS)[name].phase}.ckpt")
    )


def run(out: Path, name: str, seed: int) -> None:
    """Train one row on one thread, and judge it on rooms of another seed."""
    row, folder = (DETECTORS | ROWS)[name], folder_of(out, name, seed)
    if (folder / "judged.json").exists():
        return
    torch.set_num_threads(1)
    logging.disable(logging.INFO)

    def launch(command: str, rooms: str, *args: str) -> Report:
        shared = [
            f"--data.scans={out / rooms / 'scannet'}",
            f"--data.annotations={out / rooms / 'scanrefer'}",
        ]
        shared += [
            f"--data.cache={out / 'cache'}",
            f"--trainer.default_root_dir={folder}",
            "--trainer.devices=1",
        ]
        shared += [
            "--evaluation.meteor=false",
            "--evaluation.blind_control=false",
            "--trainer.enable_progress_bar=false",
        ]
        cli = parse(command, expand([*args, *shared]))
        with redirect_stdout(None):
            getattr(cli.trainer, command)(
                cli.model, datamodule=cli.datamodule, ckpt_path=cli.config["ckpt_path"]
            )
        return cli.config_init["evaluation"].report

    args = [f"--config={row.model}-demo", *row.args, f"--seed_everything={seed}"]
    args += [
        f"--schedule.{phase}.epochs={row.epochs * (phase == row.phase)}"
        for phase in ("detect", "mle", "scst")
    ]
    args += [f"--model.init_from={best_of(out, row.start, seed)}"] if row.start else []
    args += [f"--ckpt_path={path}" for path in folder.glob("run-*/checkpoints/last.ckpt")]
    start = time.process_time()
    launch("fit", "train", *args)
    seconds = time.process_time() - start
    report = launch("validate", "test", f"--ckpt_path={best_of(out, name, seed)}")

    rooms, verdicts = read_truth(out / "test"), defaultdict(list)
    for found in report.per_object:
        if found["caption"] and found["threshold"] == 0.5:
            room = rooms[found["scene_id"]]
            chances = chance(found["caption"], room)
            for kind, true in check(found["caption"], room, found["object_id"]).items():
                verdicts[kind].append((true, chances[kind]))
    statements = {
        kind: {
            "count": len(pairs),
            "true": 100 * fmean(pair[0] for pair in pairs),
            "chance": 100 * fmean(pair[1] for pair in pairs),
        }
        for kind, pairs in verdicts.items()
    }
    write_results(folder / "judged.json", report.scores | {"seconds": seconds, "statements": statements})
    print(f"{name}, seed {seed}: {seconds:.0f} s", flush=True)


def spread(values: list[float]) -> str:
    return f"{fmean(values):.0f}" + (f" ± {stdev(values):.0f}" if len(values) > 1 else "")


def table(out: Path, seeds: range) -> str:
    """The finished runs in Markdown. A kind of statement shows its truth, then its chance level and count."""
    lines = [["", "Seeds", "Seconds", "CIDEr@0.5", "mAP@0.5", *KINDS], ["---"] * (5 + len(KINDS))]
    for name in ROWS:
        paths = (folder_of(out, name, seed) / "judged.json" for seed in seeds)
        if not (runs := [json.loads(path.read_text()) for path in paths if path.exists()]):
            continue
        line = [name, str(len(runs)), f"{fmean(one['seconds'] for one in runs):.0f}"]
        line += [spread([one[score] for one in runs]) for score in SCORES]
        for kind in KINDS:
            if not (stated := [one["statements"][kind] for one in runs if kind in one["statements"]]):
                line.append("never said")
                continue
            level, count = (
                fmean(one["chance"] for one in stated),
                sum(one["count"] for one in stated) / len(runs),
            )
            line.append(f"{spread([one['true'] for one in stated])} ({level:.0f}; {count:.0f})")
        lines.append(line)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("study"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at a time, on one core each")
    args = parser.parse_args()
    for name, (count, seed) in ROOMS.items():
        if not (args.out / name / "truth.json").exists():
            write_rooms(args.out / name, count, seed)
    first = [name for name, row in ROWS.items() if row.start in DETECTORS]
    stages = [(DETECTORS, 1), (first, args.seeds), ([name for name in ROWS if name not in first], args.seeds)]
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        for names, seeds in stages:
            jobs = [pool.submit(run, args.out, name, seed) for name in names for seed in range(seeds)]
            for job in jobs:
                job.result()
    (args.out / "table.md").write_text(text := table(args.out, range(args.seeds)), encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
