"""The folder of a run, and the logger that fills its `metrics.csv`."""

import csv
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from densecap3d.checkpoints.format import Checkpoint
from densecap3d.formats import locks
from densecap3d.formats.atomic import atomic_path, naming
from densecap3d.structures.errors import InputError

IDENTITY, LOCK = ".run", ".lock"
LAST = Path("checkpoints", "last.ckpt")


def home_of(checkpoint: Checkpoint) -> Path | None:
    """The folder of the run that wrote a checkpoint, if it lies in that folder's `checkpoints`."""
    folder, info = checkpoint.path.absolute().parents[:2][-1], checkpoint.info
    if checkpoint.path.absolute().parent.name != "checkpoints":
        return None
    with suppress(OSError, UnicodeError, KeyError, TypeError, yaml.YAMLError):
        if info.run_id:
            return folder if (folder / IDENTITY).read_text().strip() == info.run_id else None
        # Format 1 gave a run no id, so its folder is known by its name and its settings.
        config, seed = yaml.safe_load((folder / "config.yaml").read_bytes()), info.run["seed_everything"]
        model = config["model"]["init_args"].get("network"), config["seed_everything"]
        if re.fullmatch(r"run-\d+", folder.name) and model == (info.settings.get("network"), seed):
            return folder
    return None


def runs_under(root: Path) -> dict[int, Path]:
    """The run folders under a root, by their numbers, from the oldest to the newest."""
    numbered = {path.name.removeprefix("run-"): path for path in root.expanduser().glob("run-*")}
    return dict(sorted((int(text), path) for text, path in numbered.items() if text.isdecimal()))


def newest_checkpoint(root: Path, command: str) -> Path | None:
    """What `last` stands for: the `last.ckpt` of the newest run that has one. Only `fit` can do without."""
    for folder in reversed(runs_under(root).values()):
        if (folder / LAST).is_file():
            return folder / LAST
    if command != "fit":
        raise InputError(
            f"no run under {root} has a last.ckpt: give its trainer.default_root_dir, or the file"
        )
    return None


def folder_with_id(root: Path, run_id: str) -> Path | None:
    """The newest folder under a root that belongs to this run."""
    for folder in reversed(runs_under(root).values()):
        if (folder / IDENTITY).is_file() and (folder / IDENTITY).read_text().strip() == run_id:
            return folder
    return None


class RunFolder(Logger):
    """A run's own folder, `run-N` under `root`, which is locked while the run lasts.

    Lightning's CSV logger would not do: it deletes the rows of a resumed run, and two runs that start at
    once can get the same folder from it.
    """

    def __init__(self, root: Path, metrics: bool = True) -> None:
        super().__init__()
        self.root, self.metrics = root.expanduser(), metrics
        self.path: Path | None = None
        self.lock: BaseFileLock | None = None
        self.rows: list[dict[str, Any]] = []

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path or self.root / "run-N")

    def open(self, home: Path | None) -> Path:
        """Lock the folder that a run had before, or else a new one."""
        self.path = home or self._claim()
        try:
            self.lock = locks.acquire(self.path / LOCK)
        except locks.Locked:
            self.path, taken = None, self.path
            raise InputError(
                f"another process is running in {taken}, and holds its {LOCK}. To branch off, resume "
                "a copy of last.ckpt from outside that folder"
            ) from None
        return self.path

    def write(self, name: str, text: str) -> None:
        """Write one of the run's text files; without text, remove it."""
        path = Path(self.save_dir) / name
        if not text:
            path.unlink(missing_ok=True)
            return
        with atomic_path(path) as scratch:
            scratch.write_bytes(text.encode())

    def close(self) -> None:
        """Unlock the folder, and remove it if the run never wrote anything."""
        if self.lock and self.path:
            self.lock.release()
            self.lock = None
            if {path.name for path in self.path.iterdir()} <= {LOCK}:
                shutil.rmtree(self.path)

    def _claim(self) -> Path:
        self.root.mkdir(parents=True, exist_ok=True)
        for number in count(max(runs_under(self.root), default=0) + 1):
            with suppress(FileExistsError):
                (path := self.root / f"run-{number:03}").mkdir()
                break
        return path

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The config is in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.rows.append({"step": step, **metrics})

    @rank_zero_only
    def save(self) -> None:
        if self.rows and self.metrics and self.path:
            with naming(self.path / "metrics.csv"):
                self._append(self.rows, self.path / "metrics.csv")
        self.rows = []

    @staticmethod
    def _append(rows: list[dict[str, Any]], path: Path) -> None:
        """Rows that bring a new column have the whole file written again."""
        with path.open("a+", newline="", encoding="utf-8") as file:
            file.seek(0)
            reader = csv.DictReader(file)
            known = list(reader.fieldnames or ())
            columns = list(dict.fromkeys([*known, "step", "epoch", *(name for row in rows for name in row)]))
            if columns == known:
                file.seek(0, 2)
                csv.DictWriter(file, columns).writerows(rows)
                return
            rows = [*reader, *rows]
        with atomic_path(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)

    def finalize(self, status: str) -> None:
        self.save()
