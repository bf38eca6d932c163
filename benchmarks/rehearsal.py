"""The data path at ScanNet's size, on generated rooms. It needs Linux, and 15 GB of disk."""

import argparse
import json
import multiprocessing
import os
import re
import time
from pathlib import Path

from densecap3d.data.datamodule import ScanDataModule
from densecap3d.data.rooms.write import write_rooms
from densecap3d.data.sampling import Epoch
from densecap3d.data.transforms import Augmentation
from densecap3d.formats.results import write_results
from densecap3d.training import BiCAModule
from densecap3d.training.preparation import open_training_data

SCANS, VERTICES, EPOCHS = 1513, 150_000, 3


def private_mib(pid: int) -> float:
    """The memory that a process shares with no other, which is what grows when forked workers leak."""
    sizes = re.findall(r"Private_\w+:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
    return round(sum(map(int, sizes)) / 1024, 1)


def opened(folder: Path, workers: int, captions: str = "rooms/scanrefer") -> tuple[ScanDataModule, float]:
    data = ScanDataModule(folder / "rooms/scannet", folder / captions, folder / "cache", workers=workers)
    start = time.perf_counter()
    open_training_data(BiCAModule(), data, [False, True])
    return data, round(time.perf_counter() - start, 2)


def fewer_captions(folder: Path) -> str:
    """As many of the rooms' captions as ScanRefer has, evenly spread."""
    (folder / "fewer").mkdir(exist_ok=True)
    for split, count in (("train", 36_665), ("val", 9_508)):
        name = f"ScanRefer_filtered_{split}.json"
        records = json.loads((folder / "rooms/scanrefer" / name).read_text())
        (folder / "fewer" / name).write_text(json.dumps(records[:: max(len(records) // count, 1)][:count]))
    return "fewer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/rehearsal"), help="a new folder")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    results = {}
    for name, scans, vertices in (("many", 10 * SCANS, 1000), ("full", SCANS, VERTICES)):
        written = write_rooms(args.out / name / "rooms", scans, points=vertices)
        _, preparing = opened(args.out / name, args.workers)
        data, opening = opened(args.out / name, args.workers)
        results[name] = {
            "scans": scans,
            "captions": written.captions,
            "prepare_s": preparing,
            "open_s": opening,
        }
        if name == "many":
            data, results[name]["open_with_46173_captions_s"] = opened(
                args.out / name, args.workers, fewer_captions(args.out / name)
            )
        print(results[name], flush=True)
    for number in range(EPOCHS):
        data.epoch, start = (
            Epoch(number, 8, Augmentation(quarter_turns=True, yaw=5), "per_object"),
            time.perf_counter(),
        )
        scenes = sum(len(batch.scene_ids) for batch in data.train_dataloader())
        processes = [os.getpid(), *sorted(child.pid or 0 for child in multiprocessing.active_children())]
        results[f"epoch {number}"] = {
            "scenes": scenes,
            "seconds": round(time.perf_counter() - start, 1),
            "private_mib": [private_mib(pid) for pid in processes],  # the main process, then each worker
        }
        print(results[f"epoch {number}"], flush=True)
    write_results(args.out / "results.json", results)


if __name__ == "__main__":
    main()
