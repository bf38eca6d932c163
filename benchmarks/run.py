"""Time densecap3d through the interfaces that users call: `python -m benchmarks.run --help`."""

import argparse
import logging
import os
import re
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context, set_start_method
from pathlib import Path
from typing import Any

import torch
from benchmarks import counts
from benchmarks.jobs import Setting, groups

from densecap3d.data.rooms.write import write_rooms
from densecap3d.formats.results import write_results

ROOMS = {"small": (64, 4_000), "paper": (64, 80_000), "large": (16, 800_000)}
"""Generated scenes, and vertices in each."""


def measure(name: str, setting: Setting) -> list[dict[str, Any]]:
    """One group's rows. A unit is the time of a 2048 x 2048 float32 product, taken in the same process."""
    logging.disable(logging.INFO)
    set_start_method(None, force=True)  # loader workers start as they do for users, not as this process did
    square = torch.randn(2048, 2048)
    unit = setting.time(lambda: square @ square, 0.5)
    with redirect_stdout(None):
        timings = list(groups(setting.device)[name](setting))
    memory = {"peak_gib": peak_memory() / 2**30}
    if torch.cuda.is_initialized():
        memory["gpu_peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    return [
        {"group": name, "job": job, "seconds": time, "units": time / unit, **memory} for job, time in timings
    ]


def peak_memory() -> int:
    """The most bytes that this process has held. Linux gives kilobytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", choices=ROOMS, default="paper", help="large is ten times the points and objects"
    )
    parser.add_argument("--scenes", type=int, help="how many rooms to generate")
    parser.add_argument("--scans", type=Path, help="your raw ScanNet scans, instead of generated rooms")
    parser.add_argument("--annotations", type=Path, help="their captions")
    parser.add_argument(
        "--weights", nargs="*", default=[], metavar="MODEL=CKPT", help="instead of untrained ones"
    )
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="the groups to run, such as 'step bica'"
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also write a profile of each kind of step")
    parser.add_argument("--out", type=Path, default=Path("bench"), help="the folder for data and results")
    args = parser.parse_args()
    if bool(args.scans) != bool(args.annotations):
        parser.error("--scans and --annotations go together")

    folder = args.out / args.size
    if not args.scans:
        scenes, vertices = ROOMS[args.size]
        write_rooms(folder / "rooms", args.scenes or scenes, points=vertices)
        args.scans, args.annotations = folder / "rooms/scannet", folder / "rooms/scanrefer"
    weights = dict(pair.split("=", 1) for pair in args.weights)
    setting = Setting(
        args.size, folder, args.scans, args.annotations, weights, args.device, args.repeats, args.profile
    )
    folder.mkdir(parents=True, exist_ok=True)
    machine = {
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if args.device == "cuda" else None,
        "allocator": {name: value for name, value in os.environ.items() if name.startswith("MALLOC_")},
    }
    rows: list[dict[str, Any]] = []
    if re.search(args.only, "counts"):
        with tempfile.TemporaryDirectory() as scratch:
            for job, count in counts.rows(Path(scratch)):
                rows.append({"group": "counts", "job": job, "count": count})
                print(f"{'counts: ' + job:66}{count:10,}", flush=True)
    for name in filter(re.compile(args.only).search, groups(args.device)):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            for row in process.submit(measure, name, setting).result():
                rows.append(row)
                figures = (
                    f"{1000 * row['seconds']:10.2f} ms {row['units']:8.2f} units {row['peak_gib']:5.1f} GiB"
                )
                print(f"{name + ': ' + row['job']:66}{figures}", flush=True)
    write_results(folder / "results.json", {"setting": vars(setting), "machine": machine, "rows": rows})
    print(f"Results are in {folder / 'results.json'}")


if __name__ == "__main__":
    main()
