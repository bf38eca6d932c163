"""Train the rows of the papers' main tables on your ScanNet, and print the scores beside the published ones.

Finished runs are kept and stopped ones resume. Further arguments go to every `fit`, such as --data.scans.
"""

import argparse
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.tables import tables

from densecap3d.formats.results import read_results
from densecap3d.formats.tables import to_markdown
from densecap3d.metrics.comparable import Result

SCORES = ("cider@0.5", "bleu4@0.5", "meteor@0.5", "rouge@0.5")
INPUTS = {
    "xyz": {"color": False, "normal": False},
    "color": {"color": True, "normal": True},
    "multiview": {"color": False, "normal": True, "multiview": True},
}
# Config, input and captions: the published SCORES after each phase. From Kim et al. (2024), Tables 1 and 2,
# and Wang et al. (2022), Table 1, whose rows are each the best of 100 evaluation seeds.
PUBLISHED = {
    ("bica", "color", "scanrefer"): {
        "mle": (68.46, 38.23, 27.56, 58.56),
        "scst": (80.14, 40.16, 27.76, 56.10),
    },
    ("bica", "multiview", "scanrefer"): {
        "mle": (66.47, 36.13, 26.71, 54.54),
        "scst": (76.34, 37.34, 26.60, 54.00),
    },
    ("bica", "color", "nr3d"): {"mle": (48.77, 28.35, 25.60, 55.81), "scst": (49.81, 28.83, 25.85, 56.46)},
    ("vote2cap", "color", "scanrefer"): {
        "mle": (61.81, 34.46, 26.22, 54.40),
        "scst": (73.77, 38.21, 26.64, 54.71),
    },
    ("vote2cap", "multiview", "scanrefer"): {
        "mle": (59.32, 32.42, 25.28, 52.38),
        "scst": (70.63, 35.69, 25.51, 52.28),
    },
    ("vote2cap", "color", "nr3d"): {
        "mle": (43.84, 26.68, 25.41, 54.43),
        "scst": (45.53, 26.88, 25.43, 54.76),
    },
    ("ablations/spacap3d-base", "xyz", "scanrefer"): {"mle": (40.19, 24.71, 22.01, 45.49)},
    ("ablations/spacap3d-base", "xyz", "nr3d"): {"mle": (31.06, 17.94, 22.03, 49.63)},
    ("spacap3d", "xyz", "scanrefer"): {"mle": (42.53, 25.02, 22.22, 45.65)},
    ("spacap3d", "xyz", "nr3d"): {"mle": (31.43, 18.98, 22.24, 49.79)},
    ("spacap3d", "color", "scanrefer"): {"mle": (42.76, 25.38, 22.84, 45.66)},
    ("spacap3d", "color", "nr3d"): {"mle": (33.24, 19.46, 22.61, 50.41)},
    ("spacap3d", "multiview", "scanrefer"): {"mle": (44.02, 25.26, 22.33, 45.36)},
    ("spacap3d", "multiview", "nr3d"): {"mle": (33.71, 19.92, 22.61, 50.50)},
}


def fit(root: Path, args: list[str]) -> Path:
    """Train, or go on training, the one run under `root`. Returns its folder."""
    resume = [f"--ckpt_path={path}" for path in root.glob("run-*/checkpoints/last.ckpt")]
    command = [
        sys.executable,
        "-m",
        "densecap3d",
        "fit",
        *args,
        f"--trainer.default_root_dir={root}",
        *resume,
    ]
    if status := subprocess.run(command, check=False).returncode:
        sys.exit(status)
    return max(root.glob("run-*/results.json")).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--scanrefer", type=Path, help="the ScanRefer folder, for its rows")
    parser.add_argument("--nr3d", type=Path, help="nr3d.csv, for its rows")
    parser.add_argument("--multiview", type=Path, help="enet_feats_maxpool.hdf5, for the rows with 2D input")
    parser.add_argument("--only", default="", help="only the configs whose name holds this")
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"))
    given, extra = parser.parse_known_args()
    if not (given.scanrefer or given.nr3d):
        parser.error("give --scanrefer, --nr3d or both")

    rows: dict[str, dict[str, list[Result]]] = defaultdict(dict)
    papers = {}
    for (config, inputs, captions), phases in PUBLISHED.items():
        annotations = getattr(given, captions)
        if not annotations or given.only not in config or (inputs == "multiview" and not given.multiview):
            continue
        args = [f"--config={config}", *extra, f"--data.annotations={annotations}"]
        args += [f"--model.features.{name}={used}" for name, used in INPUTS[inputs].items()]
        args += [f"--data.multiview={given.multiview}"] * (inputs == "multiview")
        root = given.out / f"{Path(config).name}-{inputs}"
        detector = fit(root / "detector", [*args, "--schedule.mle.epochs=0", "--schedule.scst.epochs=0"])
        start = f"--model.init_from={detector / 'checkpoints/best-detect.ckpt'}"
        run = fit(root / captions, [*args, start, "--schedule.detect.epochs=0"])
        for phase in filter(read_results(run / "results.json")["phases"].__contains__, phases):
            name = f"{config}, {inputs}, {captions}, {phase}"
            rows[captions][name] = [Result(run, phase)]
            papers[name] = " / ".join(f"{score:.2f}" for score in phases[phase])
    for table in (table for own in rows.values() for table in tables(own, SCORES)):
        table.columns["Published C / B-4 / M / R"] = [papers[name] for name in table.columns["Run"]]
        print(f"\n{to_markdown(table)}")


if __name__ == "__main__":
    main()
