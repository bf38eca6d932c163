"""Train one row, and judge it on rooms of another seed."""

import logging
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

import torch
from benchmarks.study.rows import Row

from densecap3d.cli.configs import expand
from densecap3d.cli.trainer import CLI, parse
from densecap3d.data.rooms.truth import chance, check, read_truth
from densecap3d.formats.evidence import evidence_path, write_evidence
from densecap3d.formats.results import write_results
from densecap3d.metrics import Report

JUDGED = "judged.json"


def run(row: Row, seed: int, out: Path, captions: Path | None) -> None:
    """Write the row's `JUDGED` file, on one thread. `captions` are the real ones of the floor plans."""
    folder = row.folder(out, seed)
    if (folder / JUDGED).exists():
        return
    torch.set_num_threads(1)
    logging.disable(logging.INFO)

    def launch(command: str, part: str, *args: str) -> CLI:
        rooms = out / row.data / part
        shared = [
            f"--data.scans={rooms / 'scannet'}",
            f"--data.annotations={captions if row.data == 'plans' else rooms / 'scanrefer'}",
            f"--data.cache={out / 'cache'}",
            f"--trainer.default_root_dir={folder}",
            "--trainer.devices=1",
            "--trainer.enable_progress_bar=false",
            "--evaluation.meteor=false",
            "--evaluation.blind_control=false",
        ]
        cli = parse(command, expand([*args, *shared]))
        with redirect_stdout(None):
            getattr(cli.trainer, command)(
                cli.model, datamodule=cli.datamodule, ckpt_path=cli.config["ckpt_path"]
            )
        return cli

    def best(of: Row) -> Path:
        return max(of.folder(out, seed).glob(f"run-*/checkpoints/best-{of.phase}.ckpt"))

    args = [*row.arguments(), f"--seed_everything={seed}"]
    args += [f"--model.init_from={best(row.start)}"] if row.start else []
    resume = [f"--ckpt_path={path}" for path in folder.glob("run-*/checkpoints/last.ckpt")]
    start = time.process_time()
    steps = launch("fit", "train", *args, *resume).trainer.global_step
    cost = {"steps": steps, "seconds": None if resume else time.process_time() - start}
    report = launch("validate", "test", f"--ckpt_path={best(row)}").config_init["evaluation"].report
    statements = judge(report, out / row.data / "test") if row.data == "rooms" else {}
    write_evidence(evidence_path(folder / JUDGED), report.evidence)
    write_results(folder / JUDGED, report.to_json() | cost | {"statements": statements})
    print(f"{row.data}, {row.name}, seed {seed} is done", flush=True)


def judge(report: Report, folder: Path) -> dict[str, dict[str, float]]:
    """For each kind of statement: how many were made, and the percentages that are true and due to chance."""
    rooms, verdicts = read_truth(folder), defaultdict(list)
    for found in report.per_object:
        if found["caption"] and found["threshold"] == 0.5:
            room = rooms[found["scene_id"]]
            chances = chance(found["caption"], room)
            for kind, true in check(found["caption"], room, found["object_id"]).items():
                verdicts[kind].append((true, chances[kind]))
    return {
        kind: {
            "count": len(pairs),
            "true": 100 * fmean(true for true, _ in pairs),
            "chance": 100 * fmean(level for _, level in pairs),
        }
        for kind, pairs in verdicts.items()
    }
