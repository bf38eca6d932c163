"""Everything that is wrong with the data, gathered into one message with remedies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import fill
from typing import NamedTuple

from densecap3d.formats.atomic import atomic_path
from densecap3d.structures.errors import InputError

SHOWN = 30
"""Lines of one kind in the message. A longer list goes to a file."""


class Kind(NamedTuple):
    """A kind of problem."""

    heading: str
    remedy: str


NO_SCANNET = Kind(
    "ScanNet is missing",
    "Request it at https://github.com/ScanNet/ScanNet, and set --data.scans to its root or to a scannet_data "
    "folder, or to a folder of your own scans (docs/labels.md lists the files). To try everything on "
    "generated rooms instead, run `make demo`.",
)
NO_CAPTIONS = Kind(
    "Captions are missing",
    "Get ScanRefer at https://github.com/daveredrum/ScanRefer or Nr3D at https://referit3d.github.io, and "
    "set --data.annotations to ScanRefer's folder or to nr3d.csv.",
)
NO_LISTS = Kind(
    "Nothing says which scans are for training and which for validation",
    "Put scannetv2_train.txt and scannetv2_val.txt (Tasks/Benchmark at https://github.com/ScanNet/ScanNet, "
    "or your own, one scan a line) in the --data.scans folder. ScanRefer needs no lists.",
)
EMPTY = Kind(
    "A split has nothing in it",
    "Check the split lists and the captions. Boxes without captions train a detector alone, with "
    "--schedule.mle.epochs 0 --schedule.scst.epochs 0.",
)
BOTH_SPLITS = Kind(
    "Scans are in both the training and the validation split",
    "Remove each from one split's list and captions, or the validation scores would mean nothing.",
)
MISSING_SCANS = Kind(
    "Scans are missing",
    "Download them, or take them out of the file that asks for them. To train without validation, set "
    "--data.annotations to the training file alone and empty scannetv2_val.txt, if there is one.",
)
MISSING_FILES = Kind("Files are missing", "Add, download or export them; docs/data.md says what each is for.")
BROKEN = Kind("Files are broken", "Put right what each line names, or download or export the file again.")
OTHER_LAYOUT = Kind(
    "Label files have another tool's layout",
    "Convert them to ours, whose keys docs/labels.md lists, or to labelCloud's.",
)
NO_CACHE = Kind(
    "The cache cannot be written", "Make room, or set --data.cache to a folder that you may write to."
)
CHANNELS = Kind(
    "Scans lack input channels that the model takes",
    "Use scans that have them, such as ScanNet's meshes or nine-column arrays, or turn those features off in "
    "the model's config.",
)
MULTIVIEW = Kind(
    "Multiview features do not fit the scans",
    "Their rows belong to the scannet_data arrays that they were computed from. Set --data.scans to that "
    "folder and --data.multiview to its enet_feats_maxpool.hdf5, or turn the multiview feature off.",
)
NO_OBJECT = Kind(
    "Captions describe objects that have no box",
    "An id must be that of an object of the scan, and not of a wall, floor or ceiling. Check that captions "
    "and scans are of one release, such as ScanNet v2, or remove these captions.",
)
UNKNOWN_CLASSES = Kind(
    "No object has these classes", "Correct their spelling in --data.classes, or take them out."
)
OTHER_CLASSES = Kind(
    "The data does not have the classes asked for",
    "Rename the labels, or list the classes in --data.classes. An object outside that list counts as "
    '"others" if the list has that, and is left out otherwise. Trained weights keep their own classes.',
)


class Problems:
    """Problems by kind."""

    def __init__(self) -> None:
        self.problems: dict[Kind, dict[str, None]] = {}  # each line once, in order

    def __bool__(self) -> bool:
        return bool(self.problems)

    def add(self, kind: Kind, *lines: str) -> None:
        """Note some problems, if there are any."""
        if lines:
            self.problems.setdefault(kind, {}).update(dict.fromkeys(lines))

    @contextmanager
    def catch(self, kind: Kind) -> Iterator[None]:
        """Note a reader's error and go on."""
        try:
            yield
        except (InputError, OSError) as error:
            self.add(kind, str(error))

    def raise_if_any(self, overflow: Path) -> None:
        """Raise one `InputError`. If the list is long, it is written whole to `overflow`."""
        if not self:
            return
        message = self._text(None)
        if any(len(lines) > SHOWN for lines in self.problems.values()):
            with suppress(OSError):
                with atomic_path(overflow) as scratch:
                    scratch.write_text(message + "\n", encoding="utf-8", errors="replace")
                message = f"{self._text(SHOWN)}\n\nThe whole list is in {overflow}"
        raise InputError(message)

    def _text(self, shown: int | None) -> str:
        text = ["the data is not ready."]
        for kind, lines in self.problems.items():
            text += ["", f"{kind.heading}:", *(f"  - {line}" for line in list(lines)[:shown])]
            if shown and len(lines) > shown:
                text.append(f"  ... and {len(lines) - shown:,} more")
            text.append(
                fill(kind.remedy, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
            )
        return "\n".join(text)
