"""Which scenes a process sees in an epoch, and the seeds of their random draws."""

from dataclasses import dataclass
from math import ceil
from typing import Literal, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from densecap3d.data.transforms import Augmentation

CaptionChoice = int | Literal["per_object", "all"]


@dataclass(frozen=True)
class Epoch:
    """What the training loader gives in one epoch.

    Args:
        number: Seeds the epoch's order and draws.
        batch_size: Scenes in a batch, per process.
        augmentation: The random changes to each scene.
        captions: 0 for all training scans without captions. Otherwise the described scans, each with one
            random caption "per_object", with "all" its captions, or with at most this many random ones.
        skip: How many batches to leave out at the start, as they were trained on before a resume.
    """

    number: int
    batch_size: int
    augmentation: Augmentation
    captions: CaptionChoice
    skip: int = 0


class Draw(NamedTuple):
    """All that a worker needs to make one sample, so that workers can outlive an epoch and a phase."""

    scene_id: str
    number: int  # the epoch or the evaluation seed
    seed: int | None = None  # the run's seed; None in evaluation
    augmentation: Augmentation = Augmentation()
    captions: CaptionChoice = 0


def generator(*keys: object) -> np.random.Generator:
    """A generator that depends on the text of the keys and on nothing else."""
    return np.random.default_rng(xxh3_64_intdigest("/".join(map(str, keys)).encode(errors="replace")))


@dataclass(frozen=True)
class Plan:
    """One pass over `draws`, dealt to the processes in turn. Repeats from its start make the shares equal."""

    draws: list[Draw]
    batch_size: int
    rank: int = 0
    processes: int = 1
    skip: int = 0

    def __len__(self) -> int:
        return ceil(ceil(len(self.draws) / self.processes) / self.batch_size)

    def batches(self) -> list[list[Draw]]:
        """This process's batches, without the skipped ones."""
        padded = ceil(len(self.draws) / self.processes) * self.processes
        share = [self.draws[index % len(self.draws)] for index in range(self.rank, padded, self.processes)]
        starts = range(self.skip * self.batch_size, len(share), self.batch_size)
        return [share[start : start + self.batch_size] for start in starts]
