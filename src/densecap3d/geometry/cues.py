"""What the shape of a scan says about its pose: the directions of its surfaces, and how room-like each looks.

Cues are log-odds up to a constant, so they add.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from densecap3d.geometry.frame import Frame
from densecap3d.geometry.normals import fit_planes
from densecap3d.geometry.thinning import bounds, even_rows, near_rows, usable_rows
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan

MIN_POINTS = 100
PATCHES = 4000
SAME = np.cos(np.radians(10))
"""The cosine above which two directions are about the same."""
LEVEL = 0.9
"""A surface is level if its normal has at least this much along up."""
USUAL_HEIGHTS, SPREADS = np.array([2.4, 0.8]), np.array([0.4, 0.6])
"""Metres from the floor to a scan's top and to its median seat or table, and their logarithms' spread."""


@dataclass(frozen=True, eq=False)
class Patches:
    """Small flat pieces, spread evenly over a scan's surfaces, in the file's frame and units."""

    xyz: np.ndarray  # (P, 3)
    normals: np.ndarray  # (P, 3) of either sign
    extent: np.ndarray  # (3,) along the scan's principal axes, shortest first

    @classmethod
    def of(cls, scan: Scan) -> Self:
        """Sample a scan in any unit. Its shortest extent, usually the room's height, stands in for one."""
        few = scan.xyz[usable_rows(scan.xyz, 20_000)].astype(np.float64)
        few = few[near_rows(few)] if len(few) else few
        if (count := len(np.unique(few @ (1, np.e, np.pi)))) < MIN_POINTS:
            raise InputError(f"{scan.name}: has {count} points, and a room needs at least {MIN_POINTS}")
        principal = few @ np.linalg.eigh(np.cov(few.T))[1]
        extent = np.sort(np.ptp(bounds(principal, 0.02), axis=0))
        height = max(extent[0], extent[2] / 200)
        xyz = scan.xyz[usable_rows(scan.xyz, 20_000 * np.clip(extent[1:].prod() / height**2, 1, 50))]
        xyz = xyz[near_rows(xyz)].astype(np.float64)
        xyz = xyz[even_rows(xyz, height / 50, height / 5)]
        rows = np.random.default_rng(0).permutation(len(xyz))[:PATCHES]
        return cls(xyz[rows], fit_planes(xyz, rows)[0], extent)

    def axes(self) -> np.ndarray:
        """(3, 3) rows at right angles that most normals follow: the floor's and the walls', in any order."""
        normals = self.normals
        support = (np.abs(normals[:200] @ normals[:2000].T) > SAME).sum(1)
        axes = self.frame(normals[support.argmax()]).axes
        for _ in range(8):  # turn towards the normals that are near an axis already
            cosines = normals @ axes.T
            u, _, vt = np.linalg.svd((cosines * np.exp(20 * (cosines**2 - 1))).T @ normals + axes)
            axes = u @ vt
        return axes

    def has_level(self, up: np.ndarray) -> bool:
        """Whether more surface lies across this direction than would by chance."""
        return bool((np.abs(self.normals @ up) > SAME).mean() > 0.04)

    def frame(self, up: np.ndarray) -> Frame:
        """The frame with this up, turned to the commonest heading of the walls, and longest along y."""
        frame = Frame.along(up)
        x, y, z = frame.axes @ self.normals.T
        headings = np.exp(4j * np.arctan2(y, x)[np.abs(z) < 0.3])
        mode = headings.sum()
        for _ in range(10):  # mean shift, so that furniture at an angle has no pull
            mode = headings @ np.exp(4 * (headings * np.exp(-1j * np.angle(mode))).real)
        frame = replace(frame, yaw=float(np.angle(mode)) / 4, origin=self.xyz.mean(0))
        width, depth, _ = np.ptp(bounds(frame.to_model(self.xyz)), axis=0)
        return replace(frame, quarter=bool(width > depth))

    def stand(self, frame: Frame) -> tuple[float, np.ndarray]:
        """The log-odds that this frame's z is up, and the scan's two `USUAL_HEIGHTS` at the frame's scale."""
        xyz, normals = frame.to_model(self.xyz), np.abs(self.normals @ frame.axes.T)
        low, high = bounds(xyz)
        extent = np.maximum(high - low, (high - low).max() / 1000)
        x, y, z = (xyz - low).T / extent.min()  # so that the cues hold in any unit
        top, level, askew = extent[2] / extent.min(), normals[:, 2] > LEVEL, normals.max(1) < 0.95
        turned = (askew & (normals[:, 2] < 0.15)).mean() / (askew.mean() + 0.01)
        cues = [  # a weight, and a share with a little added, so that no cue decides alone
            (2.8, min((level & (z < 0.035)).mean(), 0.1) + 0.01),  # a floor lies at the very bottom,
            (-0.8, (level & (z > 0.035) & (z < 0.15)).mean() + 0.01),  # it has less relief than a wall,
            (-2.3, (z < -0.03).mean() + 0.002),  # nothing is under it,
            (-1.7, _lowest_in_column(x[~level], y[~level], z[~level]) + 0.01),  # things reach down to it,
            (2.8, turned + 0.03),  # they are turned about no other axis than up,
            (-2.7, (~level & (z > 0.92 * top)).mean() + 0.01),  # few of them reach the top,
            (1.3, (z > 1.03 * top).mean() + 0.002),  # and there the scan frays
        ]
        tops = z[level & (z > 0.08 * top) & (z < 0.85 * top)]
        table = np.median(tops) if len(tops) >= 10 else np.nan
        odds = sum(weight * np.log(share) for weight, share in cues)
        return float(odds), np.array([top, table]) * extent.min()


def _lowest_in_column(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> float:
    """The mean, over the points, of the lowest height in their column, which is 0.1 wide."""
    column = np.unique(np.floor(10 * x) * 2**20 + np.floor(10 * y), return_inverse=True)[1]
    lowest = np.full(len(z), np.inf)
    np.minimum.at(lowest, column, z.clip(0))
    return float(lowest[column].sum() / max(len(z), 1))


def size_odds(heights: np.ndarray) -> float:
    """The log-odds of a room with these two `USUAL_HEIGHTS`, under a Student's t that allows for halls."""
    return float(np.nansum(-2.1 * np.log1p((np.log(heights / USUAL_HEIGHTS) / SPREADS) ** 2 / 4)))


def usual_scale(heights: np.ndarray) -> float:
    """The metres per unit that bring these two heights nearest to the `USUAL_HEIGHTS`."""
    known = np.isfinite(heights)
    return float(np.exp(np.average(np.log(USUAL_HEIGHTS / heights)[known], weights=SPREADS[known] ** -2)))
