import shutil
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from tests.viz.samples import VARIANTS, reframed, room_path, two_boxes, untrained

from densecap3d import InputError, viz
from densecap3d.structures.attention import ObjectAttention, SceneAttention
from densecap3d.viz.framing import spread
from densecap3d.viz.view import View

FIGURES = {
    "bica": "o4c c4o tokens words",
    "local extras": "o4c c4o tokens words",
    "o4c": "o4c tokens words",
    "knn": "tokens words",
    "vote2cap": "tokens words",
    "no local tokens": "o4c c4o words",
    "spacap3d": "neighbors neighbor_heads relations words",
    "late guide": "neighbors neighbor_heads relations",
    "no relations": "neighbors neighbor_heads words",
    "no encoder": "words",
    "detector": "",
}


@pytest.fixture(scope="module")
def attention_of(rooms):
    return cache(lambda variant: untrained(variant).attention(room_path(rooms)))


def weighted(figure):
    (trace,) = (trace for trace in figure.data if trace.type == "scatter3d" and trace.marker.cmax)
    return np.column_stack([trace.x, trace.y, trace.z]), trace.marker.color


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_figure_is_drawn_or_says_what_the_model_lacks(variant, attention_of):
    attention = attention_of(variant)
    for name in ("o4c", "c4o", "tokens", "words", "neighbors", "neighbor_heads", "relations"):
        plot = getattr(viz, f"plot_{name}")
        if name in FIGURES[variant].split():
            assert (
                f"2 {attention.description.objects[1].label}" in plot(attention, 1).layout.title.subtitle.text
            )
        else:
            with pytest.raises(InputError, match="detector only" if variant == "detector" else "has no"):
                plot(attention, 1)


def test_markers_carry_the_weights_at_their_positions(attention_of):
    attention = attention_of("bica")
    record, view = attention.objects[2], View.of(attention.description)
    xyz, weights = weighted(viz.plot_o4c(attention, 2))
    np.testing.assert_allclose(xyz, view.place(attention.context_xyz), atol=1e-6)
    np.testing.assert_array_equal(weights, record.o4c)

    figure = viz.plot_tokens(attention, 2, layer=0, head=1)
    slider, (xyz, weights) = figure.layout.sliders[0], weighted(figure)
    np.testing.assert_allclose(xyz, view.place(record.token_xyz), atol=1e-6)
    np.testing.assert_array_equal(weights, record.tokens[0, 1, slider.active])
    np.testing.assert_array_equal(
        [step.args[0]["marker.color"][0] for step in slider.steps], record.tokens[0, 1]
    )
    weights = weighted(viz.plot_tokens(attention, 2, layer=0, head=1, word=-1))[1]
    np.testing.assert_array_equal(weights, record.tokens[0, 1, -1])


def two_contexts(description, axes):
    """The first object attends to the second's centre a little more than to its own."""
    centers = np.array([found.center for found in description])
    record = ObjectAttention(0, ("a", "chair"), o4c=np.array([0.1, 0.9]), relations=np.full((2, 3, 3), 1 / 3))
    return SceneAttention(description, [record, record], centers, np.arange(2), axes, centers)


def test_figures_are_level_when_the_file_is_tilted():
    description, turn = reframed(two_boxes(), [0.3, -0.2, 0.9])
    level, tilted = two_contexts(two_boxes(), np.eye(3)), two_contexts(description, turn.T)
    for ours, theirs in zip(viz.plot_o4c(tilted).data, viz.plot_o4c(level).data, strict=True):
        np.testing.assert_allclose([ours.x, ours.y, ours.z], [theirs.x, theirs.y, theirs.z], atol=1e-5)
    offsets = [trace.text for trace in viz.plot_relations(tilted).data if trace.type == "scatter"]
    assert offsets == [("+3.5 m",), ("-2.0 m",), ("-0.2 m",)]


def test_labels_move_apart_and_into_the_picture():
    sizes = np.tile([80.0, 20], (4, 1))
    places = spread(np.array([[0, 0], [10, 5], [5, 0], [195, 99]]), sizes, np.array([400, 200]))
    assert places[0].tolist() == [0, 0] and places[3].tolist() == [160, 90]
    assert np.diff(np.sort(places[:3, 1])).min() >= 20


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_a_png_is_filled_by_its_scene(tmp_path):
    figure = viz.plot_o4c(two_contexts(two_boxes(), np.eye(3)))
    viz.write_png(tmp_path / "x.png", figure.update_layout(title=None), scale=0.5)
    pixels = np.array(Image.open(tmp_path / "x.png"), int)[8:-8, 8:-8]
    inked = (pixels < 255).any(2)
    assert inked[0].any() and inked[-1].any() and inked[:, 0].any() and inked[:, -1].any()
    scene = slice(0, int(0.85 * pixels.shape[1]))  # without the colour bar
    assert len(pixels) > 0.8 * 0.5 * (figure.layout.height - figure.layout.margin.t)
    assert inked[:, scene].mean() > 0.4
    rows, columns = np.nonzero((abs(pixels[:, scene] - [0x3B, 0x0A, 0x57]) < 12).all(2))  # the heaviest mark
    assert np.ptp(rows) >= 12 and columns.min() > pixels.shape[1] / 2 and rows.min() > len(pixels) / 2


def test_a_png_that_cannot_be_written_says_why(tmp_path, monkeypatch):
    figure = viz.plot_o4c(two_contexts(two_boxes(), np.eye(3)))
    with pytest.raises(InputError, match=r"x\.pdf: .* end in \.png"):
        viz.write_png(tmp_path / "x.pdf", figure)
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "none"))
    with pytest.raises(InputError, match="Chromium"):
        viz.write_png(tmp_path / "x.png", figure)
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(InputError, match="figures extra"):
        viz.write_png(tmp_path / "x.png", figure)
    assert not list(tmp_path.iterdir())


def test_tables_and_links_carry_the_weights_of_their_layer_and_head(attention_of):
    attention = attention_of("spacap3d")
    record = attention.objects[1]
    np.testing.assert_array_equal(viz.plot_words(attention, 1, layer=0).data[0].z, record.target[0])
    shares = attention.by_object(record.neighbors[0, 1])
    shares[1] = 0
    strongest = viz.plot_neighbors(attention, 1, layer=0, head=1).layout.scene.annotations[0].text
    assert strongest.startswith(f"{shares.argmax() + 1} ") and f"{shares.max():.0%}" in strongest
    bar = viz.plot_relations(attention, 1).data[0]
    rows = [int(name.split()[0]) - 1 for name in bar.y]
    assert bar.name == "on the low side"
    np.testing.assert_array_equal(bar.x, record.relations[rows, 0, 2])


def test_words_and_names_stay_text(attention_of):
    attention = attention_of("spacap3d")
    record = replace(attention.objects[0], words=("<a href='x'>",), target=np.ones((1, 1, 1)))
    scan = replace(attention.description.scan, name="<a href='x'>")
    attention = replace(
        attention,
        objects=[record, *attention.objects[1:]],
        description=replace(attention.description, scan=scan),
    )
    for figure in (viz.plot_words(attention), viz.plot_queries(attention)):
        assert "<a " not in str(figure.to_dict()) and "&lt;a " in str(figure.to_dict())


def test_bad_choices_are_named(attention_of):
    attention = attention_of("spacap3d")
    for choice, message in (
        ({"index": 999}, "index 999"),
        ({"layer": 2}, "no layer 2"),
        ({"head": 7}, "no head 7"),
    ):
        with pytest.raises(InputError, match=message):
            viz.plot_neighbors(attention, **choice)
    nothing = replace(attention.description, objects=[])
    empty = replace(attention, description=nothing, objects=[], owner=np.full_like(attention.owner, -1))
    assert "the 0 objects" in viz.plot_queries(empty).layout.title.subtitle.text
    with pytest.raises(InputError, match="found no object"):
        viz.plot_words(empty)


def test_the_picker_redraws_every_figure_for_the_chosen_object(attention_of, monkeypatch):
    shown = []

    def display(content, **_):
        shown.append(content)
        return SimpleNamespace(update=display)

    def title(bundle):
        return bundle["application/vnd.plotly.v1+json"]["layout"]["title"]

    monkeypatch.setattr("IPython.display.display", display)
    monkeypatch.setattr("plotly.io.renderers.default", "plotly_mimetype")
    monkeypatch.setattr("plotly.io.renderers.render_on_display", True)
    picker = viz.Picker(attention_of("spacap3d"))
    picker.show(viz.plot_neighbors)
    picker.show(viz.plot_words)
    assert "layer 1, mean of heads" in title(shown[1])["text"]
    layer, head = shown[0].children[1].children
    layer.label, head.label = "mean", "1"
    assert "mean of layers, head 1" in title(shown[-1])["text"]
    picker.menu.value = 2
    assert all(">3 " in title(bundle)["subtitle"]["text"] for bundle in shown[-2:])
    picker.show(viz.plot_o4c)
    assert shown[-1]["text/plain"].startswith("Nothing to show: this model has no O4C attention")
