"""What the study trains."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

Data = Literal["rooms", "plans", "colors"]
"""Generated rooms, or the real floor plans in random or in real colours."""


class Row(NamedTuple):
    """One phase of a shipped config, from scratch or from the weights of another row.

    A row without a phase judges the weights of its `start` again, with its own `args`.
    """

    name: str
    config: str
    phase: str
    args: tuple[str, ...] = ()
    start: "Row | None" = None
    data: Data = "rooms"
    shared: bool = False  # trained once for all seeds

    def then(self, name: str, phase: str, *args: str) -> "Row":
        """A row that goes on from this one's weights."""
        return Row(name, self.config, phase, args, self, self.data)

    def decoded(self, name: str, decoding: str) -> "Row":
        """A row that writes other captions with this one's weights."""
        return self.then(name, "", f"--evaluation.decoding={decoding}")

    def arguments(self) -> list[str]:
        others = (phase for phase in ("detect", "mle", "scst") if phase != self.phase)
        return [f"--config={self.config}", *self.args, *(f"--schedule.{phase}.epochs=0" for phase in others)]

    def lineage(self) -> list["Row"]:
        """The rows that this one builds on, and then itself."""
        return [*(self.start.lineage() if self.start else ()), self]

    def folder(self, out: Path, seed: int) -> Path:
        name = re.sub(r"\W+", "-", self.name.lower())
        return out / self.data / "runs" / name / f"seed-{0 if self.shared else seed}"


def _ablations() -> list[Row]:
    votenet = Row("VoteNet", "spacap3d-demo", "detect", ("--schedule.detect.epochs=6",), shared=True)
    bica = Row("BiCA's detector", "small/ablate", "detect", ("--schedule.detect.epochs=5",), shared=True)
    vote2cap = bica._replace(name="Vote2Cap-DETR's detector", args=("--config=vote2cap", *bica.args))
    frozen = "--schedule.mle.epochs=4", "--schedule.mle.frozen=[detector]"
    color = "--model.features.color=true", "--model.features.normal=true"  # the paper ablates without them
    objects = "--model.network.local_tokens=8", "--model.network.local_objects=12"
    return [
        *(
            votenet.then(
                f"SpaCap3D, captions a scene: {count}",
                "mle",
                *("--schedule.mle.epochs=2", f"--schedule.mle.captions={count}"),
            )
            for count in (1, "per_object", "all")
        ),
        *(
            votenet.then(
                f"SpaCap3D {name.upper()}", "mle", f"--config=ablations/spacap3d-{name}", *color, *frozen
            )
            for name in "abcd"
        ),
        vote2cap.then("Vote2Cap-DETR", "mle", "--config=vote2cap", *frozen),
        *(
            bica.then(f"BiCA, {name}", "mle", f"--config=ablations/bica-{name}", *frozen)
            for name in ("instance", "knn", "o4c", "o4c-c4o")
        ),
        bica.then("BiCA with object tokens", "mle", *objects, *frozen),
    ]


def _recipe(name: str, config: str, data: Data) -> list[Row]:
    detect = Row(f"{name}, detection", config, "detect", data=data)
    return detect.then(f"{name}, MLE", "mle").then(f"{name}, SCST", "scst").lineage()


def _decodings(name: str, mle: Row) -> list[Row]:
    scst = mle.then(f"{name}, SCST, consensus", "scst", "--schedule.scst.epochs=1")
    return [
        *(mle.decoded(f"{name}, MLE, {decoding}", decoding) for decoding in ("greedy", "beam")),
        mle,
        scst.decoded(f"{name}, SCST, greedy", "greedy"),
        scst,
    ]


PAPER, FAST = _recipe("Paper's recipe", "small/rooms", "rooms"), _recipe("Fast recipe", "bica-demo", "rooms")
MIRROR = "--schedule.mle.augmentation={mirror: true, quarter_turns: false}"

ABLATIONS = [*_ablations(), PAPER[1], *FAST[1:], FAST[0].then("Fast recipe, MLE, mirrored", "mle", MIRROR)]
ROOMS = [*PAPER, *FAST]
DETECTOR = Row("Fast recipe, detection", "small/plans-fast", "detect", data="colors")
SMALL_BICA = DETECTOR.then("Fast recipe, MLE, consensus", "mle")
PLANS = [*_recipe("Paper's recipe", "small/plans", "colors"), DETECTOR, SMALL_BICA]
BOXES = [Row("Box captioner, MLE, consensus", "small/plans-boxes", "mle", data="colors")]
DECODING = [*_decodings("Box captioner", BOXES[0]), *_decodings("Fast recipe", SMALL_BICA)]
FIRST_STAGE = "--schedule.detect.epochs=2", "--model.network.detector.fit_points=0"
INGREDIENTS = [
    Row(name, "small/plans-fast", "detect", (*FIRST_STAGE, *args), data="plans")
    for name, *args in (
        ("All of them",),
        ("Adam for Muon", "--schedule.optimizer=adam", "--schedule.detect.lr=3e-3"),
        ("No token head", "--model.network.detector.foreground=0"),
        ("Queries among all votes", "--model.network.detector.foreground=1"),
        ("One proposal a box", "--model.loss.overlap=1"),
        ("Sizes as shares", "--model.network.detector.sizes=share"),
        ("Decay from the start", "--schedule.detect.hold=0"),
        ("Vote weight 10", "--model.loss.vote=10"),
    )
]
