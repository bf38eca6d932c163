"""The ways from a captioner's probabilities to one caption."""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

from torch import Tensor

from densecap3d.models.captioner import Captioner, Prompt
from densecap3d.models.search import search
from densecap3d.prediction.consensus import consensus
from densecap3d.structures.errors import InputError

DecodingName = Literal["greedy", "beam", "consensus"]

BEAMS = 5
"""The width of a beam search, for a model that has none of its own."""
SAMPLES, MAX_SAMPLES = 16, 512


@dataclass(frozen=True)
class Method:
    """How captions are written.

    Args:
        decoding: The likeliest word at each step, a beam search, or the consensus of samples. By default a
            beam search, which at a width of 1 is greedy.
        beams: The width of the beam search.
        samples: How many captions of an object the consensus draws.
    """

    decoding: DecodingName | None = None
    beams: int = 1
    samples: int = SAMPLES

    def __post_init__(self) -> None:
        if self.decoding not in (None, *get_args(DecodingName)):
            raise InputError(f"the decoding is greedy, beam or consensus, not {self.decoding!r}")
        if self.beams < 1:
            raise InputError(f"the beam size must be 1 or more, not {self.beams}")
        if not 2 <= self.samples <= MAX_SAMPLES:
            raise InputError(f"samples must be from 2 to {MAX_SAMPLES}, not {self.samples}")

    def asked(self, beams: int | None = None, decoding: DecodingName | None = None) -> Self:
        """This method with a user's choices. A beam size alone asks for a beam search."""
        if beams is None:
            return replace(self, decoding=decoding or self.decoding)
        if decoding not in (None, "beam"):
            raise InputError(
                f"a beam size goes with the decoding beam, not {decoding}: leave out one of them"
            )
        return replace(self, decoding=None, beams=beams)

    @property
    def width(self) -> int:
        """That of the search, unless this is the consensus."""
        if self.decoding == "beam":
            return self.beams if self.beams > 1 else BEAMS
        return 1 if self.decoding == "greedy" else self.beams

    def to_json(self) -> dict[str, str | int]:
        """What results say of it."""
        if self.decoding == "consensus":
            return {"decoding": "consensus", "samples": self.samples}
        return {"decoding": "beam" if self.width > 1 else "greedy", "beams": self.width}

    def write(self, captioner: Captioner, prompt: Prompt) -> Tensor:
        """The caption of each of C objects, as (C, T) tokens."""
        if self.decoding == "consensus":
            return consensus(captioner, prompt, self.samples)
        return search(captioner, prompt, self.width)[:, 0]
