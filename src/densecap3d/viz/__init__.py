"""Figures and the offline page."""

from densecap3d.viz.figures import (
    plot_c4o,
    plot_neighbor_heads,
    plot_neighbors,
    plot_o4c,
    plot_queries,
    plot_relations,
    plot_tokens,
    plot_words,
)
from densecap3d.viz.page import notebook_html, write_page
from densecap3d.viz.picker import Picker
from densecap3d.viz.png import write_png

__all__ = [
    "Picker",
    "notebook_html",
    "plot_c4o",
    "plot_neighbor_heads",
    "plot_neighbors",
    "plot_o4c",
    "plot_queries",
    "plot_relations",
    "plot_tokens",
    "plot_words",
    "write_page",
    "write_png",
]
