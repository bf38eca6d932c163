"""What the attention figures share: a faint scan to draw on, titles, and the choice of layer and head."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from densecap3d.structures.attention import ObjectAttention, SceneAttention
from densecap3d.structures.errors import InputError
from densecap3d.text.vocabulary import EOS, SPECIALS
from densecap3d.viz.view import View, color_of, thin

CLOUD_POINTS = 15_000
LINE_WORDS = 22
INK, GREY = "#1c2430", "#98a2b3"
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
    words = [
        f"<b><u>{plain(word)}</u></b>" if step == marked else plain(word)
        for step, word in enumerate(attention.objects[index].words)
        if word != SPECIALS[EOS] or step == marked
    ]
    lines = [" ".join(words[start : start + LINE_WORDS]) for start in range(0, len(words), LINE_WORDS)]
    name = f'<b><span style="color:{color_of(index)}">{name_of(attention, index)}</span></b>'
    return f"{name}  {'<br>'.join(lines)}"


def titled(figure: go.Figure, title: str, subtitle: str, height: int = 620) -> go.Figure:
    """Give a figure the common look."""
    heading = {"text": title, "font_size": 18, "x": 0.02, "y": 1 - 30 / height, "yanchor": "top"}
    return figure.update_layout(
        template="plotly_white",
        title=heading | {"subtitle": {"text": subtitle, "font_size": 14}},
        font_color=INK,
        height=height,
        margin={"l": 10, "r": 10, "t": 90, "b": 10},
        legend={"orientation": "h", "x": 0.02, "y": 0, "itemsizing": "constant"},
    )


class Canvas:
    """A 3D figure of a pale scan, or of its part around `near`. Positions are in the file's frame."""

    def __init__(self, attention: SceneAttention, near: np.ndarray | None = None) -> None:
        self.attention, description = attention, attention.description
        self.view = View.of(description)
        self.corners = self.view.boxes(description)
        self.centers = np.reshape([found.center for found in description.objects], (-1, 3))
        xyz, rgb = self.view.cloud(description.scan, thin(description.scan, 20 * CLOUD_POINTS))
        low, high = -self.view.extent / 2, self.view.extent / 2
        if near is not None:
            low, high = self.view.place(near).min(0) - 0.04, self.view.place(near).max(0) + 0.04
        rows = np.flatnonzero(((xyz > low - 0.02) & (xyz < high + 0.02)).all(1))
        rows = np.random.default_rng(0).permutation(rows)[:CLOUD_POINTS]
        colors = [f"#{r:02x}{g:02x}{b:02x}" for r, g, b in (0.7 * rgb[rows] + 50).astype(int).tolist()]
        marker = {"size": 1.6 if len(rows) > CLOUD_POINTS / 3 else 2.4, "color": colors, "opacity": 0.3}
        self.figure = go.Figure()
        self._add(xyz[rows], mode="markers", marker=marker)
        floor = {"x": [low[0], high[0]] * 2, "y": np.repeat([low[1], high[1]], 2), "i": [0, 1], "j": [1, 3]}
        floor |= {"k": [2, 2], "z": [-self.view.extent[2] / 2 - 0.005] * 4, "color": GREY, "opacity": 0.12}
        self.figure.add_mesh3d(
            **floor, lighting={"ambient": 1, "diffuse": 0, "specular": 0}, hoverinfo="skip"
        )
        self._frame(low, high)

    def _frame(self, low: np.ndarray, high: np.ndarray) -> None:
        middle, reach = (low + high) / 2, float(np.linalg.norm(high - low)) or 1.0
        axes = {
            f"{name}axis": {"visible": False, "showspikes": False, "range": [at - reach, at + reach]}
            for name, at in zip("xyz", middle, strict=True)
        }
        x, y = (0.2, -0.62) if (high - low)[0] >= (high - low)[1] else (0.62, 0.2)
        camera = {"eye": {"x": x, "y": y, "z": 0.8}, "center": {"z": -0.1}}
        self.figure.update_scenes(
            **axes, aspectmode="manual", aspectratio=dict.fromkeys("xyz", 2), camera=camera
        )

    def _add(self, placed: np.ndarray, name: str | None = None, **style: Any) -> None:
        x, y, z = placed.reshape(-1, 3).astype(np.float32).T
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
        x, y, _ = self.corners[index].mean(0)
        note = {"x": x, "y": y, "z": self.corners[index, :, 2].max(), "showarrow": False, "yshift": 10}
        note |= {
            "text": f"{name_of(self.attention, index)} {text}".strip(),
            "bgcolor": color or color_of(index),
        }
        self.figure.layout.scene.annotations += (note | {"font": {"color": "white", "size": 12}},)

    def target(self, index: int) -> None:
        """Mark the object that the figure is about."""
        self.boxes([index], INK, 7)
        self.label(index, color=INK)

    def links(self, index: int, weights: np.ndarray) -> str:
        """Join an object to the others by (P,) weights on the proposals, and say where the rest went."""
        shares = self.attention.by_object(weights)
        others = [other for other in np.argsort(-shares).tolist() if other != index]
        strong = [other for other in others[:8] if shares[other] >= 0.005]
        self.boxes([other for other in others if other not in strong], "#c9ced6", 1.5)
        for other in strong:
            width = 1.5 + 14 * float(shares[other] / shares[strong[0]])
            self.boxes([other], color_of(other), 3)
            self.lines(self.centers[[other]], self.centers[index], color_of(other), width)
            self.label(other, f"<b>{shares[other]:.0%}</b>")
        self.target(index)
        return f"{shares[index]:.0%} on itself, {max(0, 1 - shares.sum()):.0%} on no object"


def marker_sizes(weights: np.ndarray, top: float) -> np.ndarray:
    """Diameters in pixels."""
    return 4 + 24 * np.sqrt(weights / top)
