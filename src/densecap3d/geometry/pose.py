"""Which way is up in a scan, and how long its unit is.

Each guess gets log-odds from what files usually hold and from the scan's shape. Where that leaves several in
the running, a detector looks at each. If none stands out even then, the user is asked.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import softmax

from densecap3d.geometry.cues import SAME, USUAL_HEIGHTS, Patches, size_odds, usual_scale
from densecap3d.geometry.frame import UPRIGHT, Frame
from densecap3d.geometry.parts import floor_middle, select, settle
from densecap3d.geometry.storeys import storeys
from densecap3d.geometry.thinning import usable_rows
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan

Scale = float | Literal["auto"] | None
Detect = Callable[[Scan], np.ndarray]
"""From a room in the model's frame to the (K,) probability that each box found is a known object."""

UNITS = {1.0: "metres", 0.01: "centimetres", 0.001: "millimetres", 0.0254: "inches", 0.3048: "feet"}
METRIC_UNITS = (1.0, 0.01, 0.001)
DEPTH_CAMERA_UP = (0, -1, 0)
"""Only a depth camera's frame declares this up, and no such camera measures in inches or feet."""
SNAP = 2.0
"""Degrees of tilt that count as none."""
NEAR = math.cos(math.radians(55))
"""The cosine of the farthest that a direction can be from its nearest axis."""
EXPECTED_UP, COMMON_UP, METRES, NO_UNIT = 6.0, 4.5, 1.5, -4.0
"""Prior log-odds: of the expected up, of an exact z or y, of metres, and of a scale that is no unit."""
CLEAR, RUNNING, MOST_LOOKS = 2.5, 7.0, 6
"""The leads in log-odds at which the expected pose, and any other, need no detector; the most it sees."""
SURE = 0.87
"""The probability at which a pose other than the expected one is taken."""


@dataclass(frozen=True, eq=False)
class Guess:
    """A pose, with its log-odds."""

    frame: Frame
    odds: float  # from the priors and the scan's shape
    expected: bool  # whether it is about level as the file stands, and in metres unless told otherwise
    seen: float = 0.0  # what the detector adds


def find_pose(scan: Scan, detect: Detect, up: str | None = None, scale: Scale = None) -> Frame:
    """The frame in which a scan is level and in metres, with its walls along the axes.

    Args:
        scan: Points in any frame and unit.
        detect: Called only where the scan's shape leaves doubt, or to estimate the scale.
        up: The file's axis that is nearest to up. By default any direction may be up.
        scale: Metres per unit, or "auto" to estimate it. By default one of the `UNITS`.
    """
    patches = _checked_patches(scan, up, scale)
    best, *rivals = guesses = _shortlist(patches, up, scale, scan.up)

    def look(frame: Frame) -> float:
        return _detector_odds(detect(_middle_room(scan, patches, frame)))

    if rivals and not (best.expected and best.odds - rivals[0].odds > CLEAR):
        guesses = [replace(guess, seen=look(guess.frame)) for guess in guesses]
    frame = _choose(scan.name, guesses, up, scale)
    if scale != "auto":
        return frame
    factors, heights = 1.18 ** np.arange(-5, 6), patches.stand(frame)[1]
    odds = [size_odds(heights * k) + look(replace(frame, scale=frame.scale * k)) for k in factors]
    return replace(frame, scale=float(f"{frame.scale * np.exp(softmax(odds) @ np.log(factors)):.3g}"))


def assumptions(frame: Frame, up: str | None, scale: Scale) -> str:
    """What `find_pose` settled beyond these options, such as "y is up, lengths are in feet"."""
    said = []
    if tilt := round(frame.tilt_degrees):
        said.append(f"up is {tilt} degrees from {frame.up}")
    elif up != frame.up:
        said.append(f"{frame.up} is up")
    if scale is None:
        said.append(f"lengths are in {UNITS[frame.scale]}")
    elif scale == "auto":
        said.append(f"a unit is about {frame.scale:g} m")
    return ", ".join(said)


def _checked_patches(scan: Scan, up: str | None, scale: Scale) -> Patches:
    if up is not None and up not in UPRIGHT:
        raise InputError(f"up must be one of {', '.join(UPRIGHT)}, not {up!r}")
    if scale is None or scale == "auto":
        return Patches.of(scan)
    if isinstance(scale, str) or not 0 < scale < math.inf:
        raise InputError(f"scale must be 'auto' or a positive number of metres per unit, not {scale!r}")
    patches = Patches.of(scan)
    shortest, _, longest = patches.extent * scale
    if shortest > 30 or not 0.2 <= longest <= 1000:
        raise InputError(
            f"{scan.name}: at --scale {scale:g} the scan would be {longest:,.4g} m across, which makes no "
            "sense indoors. Leave --scale out to have the unit recognised"
        )
    return patches


def _shortlist(patches: Patches, up: str | None, scale: Scale, declared: np.ndarray | None) -> list[Guess]:
    """The guesses that are in the running before the detector has seen them, best first."""
    expected = (Frame(up or "z") if up or declared is None else Frame.along(declared)).axes[2]
    is_depth_frame = declared is not None and np.array_equal(declared, DEPTH_CAMERA_UP)
    units = METRIC_UNITS if is_depth_frame else tuple(UNITS)
    near: list[Guess] = []
    others: list[Guess] = []
    for frame in _level_frames(patches, expected, stated=up is not None):
        cosine = frame.axes[2] @ expected
        (near if cosine > NEAR else others).extend(_guesses(patches, frame, scale, units, cosine))
    if declared is not None:  # shape alone never outvotes the format
        lag = max(guess.odds for guess in near + others) - max(guess.odds for guess in near)
        near = [replace(guess, odds=guess.odds + max(lag, COMMON_UP)) for guess in near]
    guesses = sorted(near + others, key=lambda guess: -guess.odds)
    running = [guess for guess in guesses[:MOST_LOOKS] if guesses[0].odds - guess.odds < RUNNING]
    # The cues are those of rooms, so they would miss a house that stands as expected.
    return running + [
        one for one in guesses[len(running) :] if one.expected and _is_house(patches, one.frame)
    ]


def _is_house(patches: Patches, frame: Frame) -> bool:
    """Whether the scan has the height of two to ten storeys in this frame."""
    return 2 <= patches.stand(frame)[1][0] / USUAL_HEIGHTS[0] <= 10


def _level_frames(patches: Patches, expected: np.ndarray, *, stated: bool) -> list[Frame]:
    """A frame for each way along the room's three axes, and for the expected up if none comes near it."""
    ups = [sign * axis for axis in patches.axes() for sign in (1, -1)]
    ups = [up.round() if Frame.along(up).tilt_degrees < SNAP else up for up in ups]
    if patches.has_level(expected) and max(up @ expected for up in ups) < SAME:  # as under a sloping roof
        ups.append(expected)
    if stated:
        ups = [up for up in ups if up @ expected > NEAR and patches.has_level(up)] or [expected]
    return [patches.frame(up) for up in ups]


def _guesses(
    patches: Patches, frame: Frame, scale: Scale, units: Sequence[float], cosine: float
) -> list[Guess]:
    """This frame, whose up has this cosine with the expected one, at each scale that the option allows."""
    upright, heights = patches.stand(frame)
    upright += max(
        EXPECTED_UP * max(cosine, 0) ** 40,  # half of it is left at a tilt of 10 degrees
        COMMON_UP * (frame.up in ("z", "y") and not frame.tilt_degrees),
    )
    usual = usual_scale(heights)
    if scale is not None:
        priors = {usual if scale == "auto" else float(scale): 0.0}
    else:
        priors = dict.fromkeys(units, 0.0) | {1.0: METRES}
        if all(abs(math.log(usual / unit)) > math.log(1.7) for unit in units):
            priors[usual] = NO_UNIT  # never taken, but it raises the question
    level = cosine > SAME
    return [
        Guess(
            replace(frame, scale=one),
            upright + prior + size_odds(heights * one),
            level and (scale is not None or one == 1),
        )
        for one, prior in priors.items()
    ]


def _middle_room(scan: Scan, patches: Patches, frame: Frame) -> Scan:
    """The fullest storey within 4 m of the scan's middle along x and y, as the model would see it."""
    middle = patches.xyz[np.linalg.norm(patches.xyz - frame.origin, axis=1).argmin()]
    rows = usable_rows(scan.xyz, 2 * 10**6)
    rows = rows[np.abs(replace(frame, origin=middle).to_model(scan.xyz[rows])[:, :2]).max(1) < 4]
    room = settle(select(scan, rows, scan.xyz[rows]), frame)[0]
    rows = max(storeys(room.xyz).values(), key=len)
    return select(room, rows, room.xyz[rows] - floor_middle(room.xyz[rows]))


def _detector_odds(probability: np.ndarray) -> float:
    """From the five surest boxes. Below 0.78 they count for nothing, so a weak detector has no say."""
    doubt = 1.001 - np.sort(probability)[-5:]
    return 0.7 * float((-np.log(doubt) - 1.5).clip(0).sum())


def _choose(name: str, guesses: list[Guess], up: str | None, scale: Scale) -> Frame:
    """The best guess, if it is expected and nothing speaks against it, or `SURE` in all that is open."""
    chances = softmax([guess.odds + guess.seen for guess in guesses])
    winner = guesses[chances.argmax()]
    detector_agrees = max(guess.seen for guess in guesses) < winner.seen + 1
    shape_agrees = guesses[0].frame.up == winner.frame.up
    if winner.expected and detector_agrees and shape_agrees:
        return winner.frame
    best, frames = winner.frame, [guess.frame for guess in guesses]
    order = np.argsort(-chances)
    if guesses[0].expected:  # against both the file and the shape, a detector can only raise the question
        chances = (chances + np.eye(len(guesses))[0]) / 2
    likely = [frames[index] for index in order if chances[index] > 0.01]
    doubts = []
    if up is None and chances @ [np.array_equal(frame.axes, best.axes) for frame in frames] < SURE:
        axes = " or ".join(dict.fromkeys(f"--up {frames[index].up}" for index in order))
        doubts.append(f"which way is up. Name the axis that is nearest to it, probably {axes}")
    if scale is None and chances @ [frame.scale == best.scale in UNITS for frame in frames] < SURE:
        scales = " or ".join(dict.fromkeys(_scale_option(frame.scale) for frame in likely))
        doubts.append(
            f"the unit. Give --scale auto to estimate it, or the metres per unit, probably {scales}"
        )
    if doubts:
        raise InputError(f"{name}: cannot tell " + ". Nor ".join(doubts))
    return best


def _scale_option(scale: float) -> str:
    return f"--scale {scale:g} ({UNITS[scale]})" if scale in UNITS else f"--scale {float(f'{scale:.2g}'):g}"
