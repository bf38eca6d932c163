"""What `prepare` shows of sound data."""

from collections import Counter

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from densecap3d.data.datamodule import ScanDataModule
from densecap3d.structures.errors import printable


def print_classes(data: ScanDataModule) -> None:
    """Print how many objects and captions each class has in the training and the validation split."""
    counts: dict[str, Counter[int]] = {}
    for split in ("train", "val"):
        objects = counts[f"{split} objects"] = Counter()
        captions = counts[f"{split} captions"] = Counter()
        references = data.references(split)
        for scene_id in data.scene_ids(split, described=False):
            boxes = data.objects(scene_id)
            for label, object_id in zip(boxes.label.tolist(), boxes.object_id.tolist(), strict=True):
                objects[label] += 1
                captions[label] += len(references.get((scene_id, object_id), ()))

    headings = (Column(heading, f"{count.total():,}", justify="right") for heading, count in counts.items())
    table = Table(Column("class", "all"), *headings, box=box.HORIZONTALS, show_edge=False, show_footer=True)
    for label, name in enumerate(data.classes):
        table.add_row(Text(printable(name)), *(f"{count[label]:,}" for count in counts.values()))
    Console().print(table)
