"""The folder of a run, and the logger that fills its `metrics.csv`."""

import csv
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from densecap3d.formats.atomic import atomic_path


class RunFolder(Logger):
    """Gives the run a new folder `run-N` under `root` when it first needs one, or continues in `resumed`.

    Lightning's CSV logger would not do: it deletes the rows of a resumed run, and two runs that start at
    once can get the same folder from it.
    """

    def __init__(self, root: Path, resumed: Path | None = None, config: str = "") -> None:
        super().__init__()
        self.root, self.path, self.config = root, resumed, config
        self.rows: list[dict[str, Any]] = []

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str | None:
        return None

    @property
    @rank_zero_only
    def save_dir(self) -> str:
        if self.path is None:
            self.path = self._claim()
        return str(self.path)

    def _claim(self) -> Path:
        self.root.mkdir(parents=True, exist_ok=True)
        numbers = (path.name.removeprefix("run-") for path in self.root.glob("run-*"))
        for number in count(max((int(text) for text in numbers if text.isdecimal()), default=0) + 1):
            try:
                (path := self.root / f"run-{number:03}").mkdir()
            except FileExistsError:
                continue
            break
        return path

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The config is in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.rows.append({"step": step, **metrics})

    @rank_zero_only
    def save(self) -> None:
        """Write what is new. Lightning first calls this once the data and the model have proved sound."""
        folder = Path(self.save_dir or "")
        if self.config:
            with atomic_path(folder / "config.yaml") as scratch:
                scratch.write_text(self.config, encoding="utf-8")
        if self.rows:
            self._append(self.rows, folder / "metrics.csv")
        self.config, self.rows = "", []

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
        if status != "failed":
            self.save()
        elif self.path and self.path.is_dir() and not any(self.path.iterdir()):  # the run never started
            self.path.rmdir()
            self.path = None
