"""Plotly figures of a `SceneAttention`.

`index` is an object's place in the description, from 0; it is shown as number `index + 1`, as on the page. A
`layer` or `head` of None is the mean of all. A figure of a part that the model lacks raises `InputError`.
"""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from densecap3d.structures.attention import SceneAttention
from densecap3d.viz.canvas import (
    HEAT,
    Canvas,
    about,
    choose,
    marker_sizes,
    name_of,
    plain,
    select,
    titled,
)
from densecap3d.viz.colors import INK

ENCODER = "encoder attention between objects, which needs a SpaCap3D with encoder layers"
MOST_ROWS = 12


def plot_queries(attention: SceneAttention) -> go.Figure:
    """Where each instance query lies, and the object that it became or duplicates."""
    canvas, xyz, owner = Canvas(attention), attention.query_xyz, attention.owner
    if attention.context_xyz is not None:
        canvas.points(attention.context_xyz, "context query", size=3.5, color="#5b9bd5", symbol="diamond")
    canvas.points(xyz[owner < 0], "instance query on no object", size=4, color=INK)
    colors = [canvas.colors[index] for index in owner[owner >= 0]]
    canvas.points(xyz[owner >= 0], "on an object, in its class's colour", size=8, color=colors)
    for color in dict.fromkeys(canvas.colors[MOST_ROWS:]):
        canvas.boxes(
            [k for k, own in enumerate(canvas.colors) if own == color and k >= MOST_ROWS], color, 1.5
        )
    for index, color in enumerate(canvas.colors[:MOST_ROWS]):
        canvas.boxes([index], color, 5)
        canvas.label(index)
    counts = f"{len(xyz)} queries, {len(colors)} of them on the {len(attention.objects)} objects"
    return canvas.finish(f"Instance queries in {plain(attention.description.scan.name)}", counts, b=34)


def plot_o4c(attention: SceneAttention, index: int = 0) -> go.Figure:
    """BiCA: one object's weights on the context queries."""
    _, weights = choose(
        attention, index, "o4c", "O4C attention, which needs a BiCA with context o4c or o4c+c4o"
    )
    assert attention.context_xyz is not None
    canvas = Canvas(attention)
    canvas.weights(attention.context_xyz, weights)
    canvas.target(index)
    return canvas.finish("O4C: the context that the object attends to", about(attention, index), r=90)


def plot_c4o(attention: SceneAttention, index: int = 0) -> go.Figure:
    """BiCA: the weights of one object's context on the objects, each with its duplicates."""
    _, weights = choose(attention, index, "c4o", "C4O attention, which needs a BiCA with context o4c+c4o")
    canvas = Canvas(attention)
    rest = canvas.links(index, weights)
    return canvas.finish(f"C4O: the objects that its context attends to ({rest})", about(attention, index))


def plot_tokens(
    attention: SceneAttention,
    index: int = 0,
    layer: int | None = -1,
    head: int | None = None,
    word: int | None = None,
) -> go.Figure:
    """BiCA and Vote2Cap-DETR: the scene tokens behind each word, with a slider over the caption.

    The slider starts at the position `word`, or else at the word with the sharpest attention.
    """
    lack = "attention from words to scene tokens, which needs a BiCA or Vote2Cap-DETR with local_tokens"
    record, weights = choose(attention, index, "tokens", lack)
    assert record.token_xyz is not None
    weights, layers = select(weights, layer, "layer")
    weights, heads = select(weights, head, "head")
    canvas, top = Canvas(attention, near=record.token_xyz), float(weights.max())
    first = int(weights.max(1).argmax()) if word is None else word
    canvas.weights(record.token_xyz, select(weights, first, "word")[0], top)
    first %= len(weights)
    trace = len(canvas.figure.data) - 1
    canvas.target(index)
    steps = []
    for step, row in enumerate(weights):
        markers = {"marker.color": [row.tolist()], "marker.size": [marker_sizes(row, top).tolist()]}
        change = [markers, {"title.subtitle.text": about(attention, index, step)}, [trace]]
        steps.append({"label": plain(record.words[step]), "method": "update", "args": change})
    slider = {"steps": steps, "active": first, "x": 0.03, "len": 0.94, "pad": {"b": 10}, "font_size": 11}
    slider["currentvalue"] = {"prefix": "writing: ", "font_size": 16}
    canvas.figure.update_layout(sliders=[slider])
    title = f"The scene tokens behind each word ({layers}, {heads})"
    return canvas.finish(title, about(attention, index, first), r=90, b=110)


def plot_neighbors(
    attention: SceneAttention, index: int = 0, layer: int | None = -1, head: int | None = None
) -> go.Figure:
    """SpaCap3D: links from the neighbours to the target, as wide as their weight in the encoder."""
    weights, layers = select(choose(attention, index, "neighbors", ENCODER)[1], layer, "layer")
    weights, heads = select(weights, head, "head")
    canvas = Canvas(attention)
    rest = canvas.links(index, weights)
    return canvas.finish(f"Neighbour to target ({layers}, {heads}; {rest})", about(attention, index))


def plot_neighbor_heads(attention: SceneAttention, index: int = 0, layer: int | None = -1) -> go.Figure:
    """SpaCap3D: each encoder head's weights on the objects that the target attends to most."""
    weights, layers = select(choose(attention, index, "neighbors", ENCODER)[1], layer, "layer")
    shares = attention.by_object(weights)
    columns = np.argsort(-shares.mean(0))[:MOST_ROWS].tolist()
    names = [name_of(attention, other) + " (itself)" * (other == index) for other in columns]
    return _heads(
        shares[:, columns], names, f"Neighbour to target, by head ({layers})", about(attention, index)
    )


def plot_words(attention: SceneAttention, index: int = 0, layer: int | None = -1) -> go.Figure:
    """Each decoder head's weight on the object's own token while it writes each word."""
    lack = (
        "target-to-word weights: a late guide gives the decoder one token to read, whose weight is always 1"
    )
    record, weights = choose(attention, index, "target", lack)
    weights, layers = select(weights, layer, "layer")
    words = list(map(plain, record.words))
    return _heads(weights, words, f"Target to word, by head ({layers})", about(attention, index))


def plot_relations(attention: SceneAttention, index: int = 0) -> go.Figure:
    """SpaCap3D: on which side it puts the nearest objects along each axis, and where their boxes are."""
    _, relations = choose(
        attention, index, "relations", "relation head, which needs a SpaCap3D with relations"
    )
    description = attention.description
    centers = np.array([found.center for found in description.objects])
    offsets = (centers - centers[index]) @ attention.axes.T * description.scale
    rows = [row for row in np.argsort(np.linalg.norm(offsets, axis=1)).tolist() if row != index][:MOST_ROWS]
    names = [name_of(attention, row) for row in rows]
    titles = ["along x", "along y", "in height"]
    figure = make_subplots(1, 3, shared_yaxes=True, subplot_titles=titles, horizontal_spacing=0.03)
    sides = [(2, "on the low side", "#8fbfe8"), (1, "level", "#e4e7ec"), (0, "on the high side", "#f5b26b")]
    for axis in range(3):
        for side, name, color in sides:
            style = {"name": name, "marker_color": color, "legendgroup": name, "showlegend": axis == 0}
            figure.add_bar(
                x=relations[rows, axis, side], y=names, orientation="h", row=1, col=axis + 1, **style
            )
        text = [f"{offset:+.1f} m" for offset in offsets[rows, axis]]
        notes = {"mode": "text", "text": text, "hoverinfo": "skip", "showlegend": False}
        figure.add_scatter(x=[0.5] * len(rows), y=names, row=1, col=axis + 1, **notes)
    title = "Predicted relations to the target, with the offsets between the boxes"
    titled(figure, title, about(attention, index), 32 * max(len(rows), 1), t=30, b=64)
    figure.update_xaxes(range=[0, 1], tickformat=".0%", tickvals=[0.25, 0.5, 0.75])
    figure.update_yaxes(autorange="reversed", type="category", ticksuffix=" ")
    return figure.update_layout(barmode="stack", legend_traceorder="normal")


def _heads(weights: np.ndarray, columns: list[str], title: str, subtitle: str) -> go.Figure:
    """A table of (heads, columns) weights. Columns go by position, as a word may come twice."""
    heat = go.Heatmap(
        z=weights,
        y=[f"head {head} " for head in range(len(weights))],
        customdata=[columns] * len(weights),
        colorscale=["#fffaf0", *HEAT],
        zmin=0,
        xgap=2,
        ygap=2,
        texttemplate="%{z:.0%}",
        hovertemplate="%{customdata}, %{y}: %{z:.1%}<extra></extra>",
        showscale=False,
    )
    figure = titled(go.Figure(heat), title, subtitle, 40 * len(weights), b=90)
    figure.update_xaxes(
        tickvals=list(range(len(columns))), ticktext=columns, tickangle=-45, showgrid=False, zeroline=False
    )
    return figure.update_yaxes(autorange="reversed", showgrid=False)
