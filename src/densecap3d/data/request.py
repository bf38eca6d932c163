"""What a run asks of the data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from densecap3d.data.source import Source, SourceSplit
from densecap3d.formats.annotations import Tokens
from densecap3d.structures.inputs import Inputs

Split = Literal["train", "val", "predict"]

SCANS, ANNOTATIONS = Path("data/scannet"), Path("data/scanrefer")
"""The defaults, which count as not set."""


@dataclass(frozen=True)
class Request:
    """Where the data is, and what a run needs of it. See `ScanDataModule` for the fields."""

    scans: Path
    annotations: Path | None
    cache: Path
    multiview: Path | None
    tokens: Tokens
    predict_split: Literal["test", "val"] | None
    inputs: Inputs
    splits: frozenset[Split]
    described: bool
    undescribed: bool
    source: Source | None
    classes: tuple[str, ...] | None
    trained_classes: tuple[str, ...] | None

    def chosen_classes(self, source: Source) -> tuple[str, ...]:
        """The classes of the weights, or else of the setting, or else the source's own."""
        return self.trained_classes or self.classes or tuple(map(str, source.classes))

    def origins(self, source: Source) -> dict[str, SourceSplit]:
        """Which of the source's splits each requested split stands for."""
        origins: dict[str, SourceSplit] = {}
        for split in sorted(self.splits):
            if split == "predict":
                origins[split] = self.predict_split or ("test" if list(source.scene_ids("test")) else "val")
            else:
                origins[split] = split
        return origins
