"""What the attention figures share: a faint scan to draw on, titles, and the choice of layer and head."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from densecap3d.geometry.frame import CORNERS
from densecap3d.structures.attention import ObjectAttention, SceneAttention
from densecap3d.structures.errors import InputError
from densecap3d.text.vocabulary import EOS, SPECIALS
from densecap3d.viz.colors import INK, class_colors, ink_on
from densecap3d.viz.framing import Camera, spread
from densecap3d.viz.view import View, thin

CLOUD_POINTS = 20_000
WIDTH, FONT = 900, 17  # pixels; printed 7 inches wide, the text has 9.5 points
LINE_LETTERS = 92
GREY = "#98a2b3"
HEAT = ["#ffe3a3", "#ffa53d", "#e8452c", "#9c1458", "#3b0a57"]
EDGES = [(row, row | bit) for row in range(8) for bit in (1, 2, 4) if not row & bit]


def choose(
    attention: SceneAttention, index: int, field: str, what: str
) -> tuple[ObjectAttention, np.ndarray]:
    """An object's record and one of its fields, or an error that says `what` the model lacks."""
    if not (count := len(attention.objects)):
        raise InputError(f"the model found no object in {attention.description.scan.name}")
    if not 0 <= index < count:
        raise InputError(f"there is no object with index {index}: choose from 0 to {count - 1}")
    record = attention.objects[index]
    if not record.words:
        raise InputError(
            "this checkpoint holds a detector only, so it has no captions and no weights behind them"
        )
    if (weights := getattr(record, field)) is None:
        raise InputError(f"this model has no {what}")
    return record, weights


def select(weights: np.ndarray, position: int | None, name: str) -> tuple[np.ndarray, str]:
    """One layer or head along the first axis, or their mean for None; and a phrase that says which."""
    if position is None:
        return weights.mean(0), f"mean of {name}s"
    if not -len(weights) <= position < len(weights):
        raise InputError(f"there is no {name} {position}: choose from 0 to {len(weights) - 1}")
    return weights[position], f"{name} {position % len(weights)}"


def plain(text: str) -> str:
    """Text that plotly will not read as markup."""
    return html.escape(text, quote=False)


def name_of(attention: SceneAttention, index: int) -> str:
    """An object's number and label, as on the page."""
    return f"{index + 1} {plain(attention.description.objects[index].label)}"


def about(attention: SceneAttention, index: int, marked: int | None = None) -> str:
    """An object's name and caption, in lines, with the word at `marked` standing out."""
    text = f"<b>{name_of(attention, index)}</b> "
    used = len(text)
    for step, word in enumerate(attention.objects[index].words):
        if word == SPECIALS[EOS] and step != marked:
            continue
        gap, used = (" ", used + 1 + len(word)) if used + len(word) < LINE_LETTERS else ("<br>", len(word))
        text += gap + (f"<b><u>{plain(word)}</u></b>" if step == marked else plain(word))
    return text


def titled(figure: go.Figure, title: str, subtitle: str, height: float, **margin: int) -> go.Figure:
    """Give a figure the common look: a plot of this `height` under its titles, and any further `margin`."""
    sides = {"l": 0, "r": 0, "t": 0, "b": 0} | margin
    sides["t"] += 66 + 22 * subtitle.count("<br>")
    height = round(height) + sides["t"] + sides["b"]
    heading = {"text": title, "font_size": FONT + 2, "x": 0.005, "y": 1 - 22 / height, "yanchor": "bottom"}
    return figure.update_layout(
        template="plotly_white",
        title=heading | {"subtitle": {"text": subtitle, "font": {"size": FONT, "color": INK}}},
        font={"color": INK, "size": FONT},
        width=WIDTH,
        height=height,
        margin=sides,
        legend={"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
    )


class Canvas:
    """A 3D figure of a pale scan, or of its part around `near`. Positions are in the file's frame."""

    def __init__(self, attention: SceneAttention, near: np.ndarray | None = None) -> None:
        self.attention, description = attention, attention.description
        self.view = View.of(description)
        self.corners = self.view.boxes(description)
        self.centers = np.reshape([found.center for found in description.objects], (-1, 3))
        colors = class_colors(found.label for found in description.objects)
        self.colors = [colors[found.label] for found in description.objects]
        xyz, rgb = self.view.cloud(description.scan, thin(description.scan, 20 * CLOUD_POINTS))
        low, high = -self.view.extent / 2, self.view.extent / 2
        if near is not None:
            low, high = self.view.place(near).min(0) - 0.04, self.view.place(near).max(0) + 0.04
        rows = np.flatnonzero(((xyz > low - 0.02) & (xyz < high + 0.02)).all(1))
        rows = np.random.default_rng(0).permutation(rows)[:CLOUD_POINTS]
        pale = [f"#{r:02x}{g:02x}{b:02x}" for r, g, b in (0.7 * rgb[rows] + 50).astype(int).tolist()]
        marker = {"size": 1.8 if len(rows) > CLOUD_POINTS / 3 else 2.6, "color": pale, "opacity": 0.22}
        self.figure = go.Figure()
        self.placed: list[np.ndarray] = []  # all that is drawn
        self.labels: list[tuple[int, str, str]] = []  # object, text and colour
        self._add(xyz[rows], mode="markers", marker=marker)
        floor = np.column_stack(
            [np.where(CORNERS[::2] > 0, high, low)[:, :2], [-self.view.extent[2] / 2 - 0.005] * 4]
        )
        self.placed.append(floor)
        flat = {"color": GREY, "opacity": 0.12, "lighting": {"ambient": 1, "diffuse": 0, "specular": 0}}
        self.figure.add_mesh3d(**_xyz(floor.T), **flat, hoverinfo="skip")

    def finish(self, title: str, subtitle: str, **margin: int) -> go.Figure:
        """The figure with its titles, seen so that all that was drawn fills it."""
        points = np.vstack(self.placed)
        points = points[np.isfinite(points).all(1)]
        middle, reach = points.mean(0), float(np.linalg.norm(np.ptp(points, axis=0))) or 1.0
        axes = {
            f"{name}axis": {"visible": False, "showspikes": False, "range": [at - reach, at + reach]}
            for name, at in zip("xyz", middle, strict=True)
        }
        camera, width = Camera.around((points - middle) / reach), WIDTH - margin.get("r", 0)
        view = {"eye": _xyz(camera.eye), "center": _xyz(camera.center)}
        self.figure.update_scenes(**axes, aspectmode="manual", aspectratio=_xyz([2, 2, 2]), camera=view)

        lids = self.corners[[index for index, _, _ in self.labels], 1::2].mean(1)
        pixels = camera.pixels((lids - middle) / reach, width)
        sizes = np.array([(0.62 * FONT * len(text), FONT + 9) for _, text, _ in self.labels]).reshape(-1, 2)
        shifts = spread(pixels + np.array([0, 12]), sizes, width / np.array([1, camera.aspect])) - pixels
        self.figure.layout.scene.annotations = [
            _xyz(lid)
            | {"text": text, "bgcolor": color, "font": {"color": ink_on(color), "size": FONT}}
            | {"showarrow": False, "xshift": dx, "yshift": dy}
            for (_, text, color), lid, (dx, dy) in zip(self.labels, lids, shifts, strict=True)
        ]
        return titled(self.figure, title, subtitle, width / camera.aspect, **margin)

    def _add(self, placed: np.ndarray, name: str | None = None, **style: Any) -> None:
        self.placed.append(placed.reshape(-1, 3))
        x, y, z = self.placed[-1].astype(np.float32).T
        hover = "text" if "hovertext" in style else "skip"
        self.figure.add_scatter3d(x=x, y=y, z=z, name=name, showlegend=bool(name), hoverinfo=hover, **style)

    def _segments(self, ends: np.ndarray, color: str, width: float, name: str | None = None) -> None:
        gaps = np.full((len(ends), 1, 3), np.nan)
        self._add(np.hstack([ends, gaps]), name, mode="lines", line={"color": color, "width": width})

    def points(self, xyz: np.ndarray, name: str | None = None, **marker: Any) -> None:
        """Markers at (N, 3) positions; with a name, they are in the legend."""
        self._add(self.view.place(xyz), name, mode="markers", marker=marker)

    def weights(self, xyz: np.ndarray, weights: np.ndarray, top: float | None = None) -> None:
        """Markers whose area and colour show (N,) weights, on a scale from 0 to `top`."""
        top = top or float(weights.max())
        bar = {"title": "weight", "thickness": 12, "len": 0.6, "outlinewidth": 0, "tickformat": ".1%"}
        marker = {"colorscale": HEAT, "cmin": 0, "cmax": top, "colorbar": bar, "opacity": 1, "line_width": 0}
        marker |= {"color": weights, "size": marker_sizes(weights, top)}
        self._add(self.view.place(xyz), mode="markers", marker=marker, hovertemplate="%{marker.color:.2%}")
        self.figure.data[-1].update(hoverinfo=None, name="")

    def lines(self, starts: np.ndarray, ends: np.ndarray, color: str, width: float) -> None:
        """Straight lines between (N, 3) positions."""
        self._segments(self.view.place(np.stack(np.broadcast_arrays(starts, ends), 1)), color, width)

    def boxes(self, indices: Sequence[int], color: str, width: float, name: str | None = None) -> None:
        """The outlines of some objects."""
        self._segments(self.corners[list(indices)][:, EDGES].reshape(-1, 2, 3), color, width, name)

    def label(self, index: int, text: str = "", color: str | None = None) -> None:
        """An object's name, and `text`, on top of its box."""
        self.labels.append(
            (index, f"{name_of(self.attention, index)} {text}".strip(), color or self.colors[index])
        )

    def target(self, index: int) -> None:
        """Mark the object that the figure is about."""
        self.boxes([index], INK, 9)
        self.label(index, color=INK)

    def links(self, index: int, weights: np.ndarray) -> str:
        """Join an object to the others by (P,) weights on the proposals, and say where the rest went."""
        shares = self.attention.by_object(weights)
        others = [other for other in np.argsort(-shares).tolist() if other != index]
        strong = [other for other in others[:8] if shares[other] >= 0.005]
        self.boxes([other for other in others if other not in strong], "#c9ced6", 1.5)
        for other in strong:
            width = 3 + 15 * float(shares[other] / shares[strong[0]])
            self.boxes([other], self.colors[other], 5)
            self.lines(self.centers[[other]], self.centers[index], self.colors[other], width)
            self.label(other, f"· {shares[other]:.0%}")
        self.target(index)
        return f"{shares[index]:.0%} on itself, {max(0, 1 - shares.sum()):.0%} on no object"


def _xyz(values: Iterable[Any]) -> dict[str, Any]:
    return dict(zip("xyz", values, strict=True))


def marker_sizes(weights: np.ndarray, top: float) -> np.ndarray:
    """Diameters in pixels."""
    return 6 + 26 * np.sqrt(weights / top)
