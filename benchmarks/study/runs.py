"""Train one row, and judge it on rooms of another seed."""

import argparse
import logging
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

import torch
from benchmarks.study.rows import Row
from benchmarks.study.truth import Truth

from densecap3d.cli.trainer import CLI, parse
from densecap3d.data.rooms.colors import NAMES_FILE
from densecap3d.data.rooms.truth import chance, check, read_truth
from densecap3d.formats.evidence import evidence_path, write_evidence
from densecap3d.formats.results import write_results
from densecap3d.structures.scan import ObjectKey

JUDGED = "judged.json"


def run(row: Row, seed: int, options: argparse.Namespace) -> None:
    """Write the row's `JUDGED` file, on one thread. `options` are the study's command line."""
    out, folder = options.out, row.folder(options.out, seed)
    if (folder / JUDGED).exists():
        return
    torch.set_num_threads(1)
    logging.disable(logging.INFO)

    def launch(command: str, part: str, *args: str) -> CLI:
        rooms = out / row.data / part
        shared = [
            f"--data.scans={rooms / 'scannet'}",
            f"--data.annotations={rooms / 'scanrefer' if row.data == 'rooms' else options.captions}",
            f"--data.cache={out / 'cache'}",
            f"--trainer.default_root_dir={folder}",
            "--trainer.devices=1",
            "--trainer.enable_progress_bar=false",
            f"--evaluation.meteor={command == 'validate' and row.config == 'boxes'}",
            "--evaluation.blind_control=false",
        ]
        cli = parse(command, [*args, *shared])
        with redirect_stdout(None):
            getattr(cli.trainer, command)(
                cli.model, datamodule=cli.datamodule, ckpt_path=cli.config["ckpt_path"]
            )
        return cli

    def best(of: Row) -> Path:
        return max(of.folder(out, seed).glob(f"run-*/checkpoints/best-{of.phase}.ckpt"))

    cost = {}
    if row.phase:
        args = [*row.arguments(), f"--seed_everything={seed}"]
        args += [f"--model.init_from={best(row.start)}"] if row.start else []
        args += ["--trainer.limit_val_batches=0"] if row.data == "colors" else []  # so they choose nothing
        resume = [f"--ckpt_path={path}" for path in folder.glob("run-*/checkpoints/last.ckpt")]
        start = time.process_time()
        steps = launch("fit", "train", *args, *resume).trainer.global_step
        cost = {"steps": steps, "seconds": None if resume else time.process_time() - start}
    trained, flags = (row, ()) if row.phase else (row.start, row.args)
    start = time.process_time()
    judged = launch("validate", "test", f"--ckpt_path={best(trained)}", *flags)
    cost["validation_seconds"] = time.process_time() - start

    evaluation, statements = judged.config_init["evaluation"], {}
    rows = [found for found in evaluation.report.per_object if found["caption"] and found["threshold"] == 0.5]
    captions = {(found["scene_id"], found["object_id"]): found["caption"] for found in rows}
    if row.data == "rooms":
        statements = judge(captions, out / row.data / "test")
    elif row.data == "colors":
        names, references = options.colors.with_name(NAMES_FILE), judged.datamodule.references("val")
        statements = Truth(options.layouts, names, references).judge(captions)
    write_evidence(evidence_path(folder / JUDGED), evaluation.report.evidence)
    about = {"boxes": evaluation.results["boxes"], "statements": statements}
    write_results(folder / JUDGED, evaluation.report.to_json() | cost | about)
    print(f"{row.data}, {row.name}, seed {seed} is done", flush=True)


def judge(captions: dict[ObjectKey, str], folder: Path) -> dict[str, dict[str, float]]:
    """For each kind of statement: how many were made, and the percentages that are true and due to chance."""
    rooms, verdicts = read_truth(folder), defaultdict(list)
    for (scene_id, object_id), caption in captions.items():
        chances = chance(caption, rooms[scene_id])
        for kind, true in check(caption, rooms[scene_id], object_id).items():
            verdicts[kind].append((true, chances[kind]))
    return {
        kind: {
            "count": len(pairs),
            "true": 100 * fmean(true for true, _ in pairs),
            "chance": 100 * fmean(level for _, level in pairs),
        }
        for kind, pairs in verdicts.items()
    }
