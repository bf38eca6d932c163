"""Notebook controls for the attention figures. They need the `notebooks` extra."""

import inspect
from collections.abc import Callable
from typing import Any

import plotly.graph_objects as go

from densecap3d.structures.attention import SceneAttention
from densecap3d.structures.errors import InputError
from densecap3d.viz.figures import plot_neighbor_heads, plot_neighbors


class Picker:
    """A menu of a scan's objects. Every figure that it shows follows the same choice."""

    def __init__(self, attention: SceneAttention) -> None:
        from ipywidgets import Dropdown

        self.attention = attention
        options = [
            (f"{index + 1} {found.label}: {found.caption or 'no caption'}", index)
            for index, found in enumerate(attention.description.objects)
        ]
        self.menu = Dropdown(options=options, description="Object", layout={"width": "95%"})

    def show(self, plot: Callable[..., go.Figure]) -> Any:
        """A widget with the figure, the menu, and menus for its layer and head if it takes them.

        Where the model lacks the part, a sentence that says so takes the figure's place.
        """
        from IPython.display import display
        from ipywidgets import Dropdown, HBox, VBox, interactive_output

        def draw(index: int | None, **choices: int | None) -> None:
            try:
                display(plot(self.attention, index or 0, **choices))
            except InputError as error:
                print(f"Nothing to show: {error}.")

        parameters, menus = inspect.signature(plot).parameters, {}
        for name, count in zip(("layer", "head"), self._stack(plot), strict=False):
            if name in parameters:
                options = [("mean", None), *((str(position), position) for position in range(count))]
                default = parameters[name].default
                start = 0 if default is None else 1 + default % count
                menus[name] = Dropdown(options=options, index=start, description=name.title())
        figure = interactive_output(draw, {"index": self.menu, **menus})
        return VBox([self.menu, HBox(list(menus.values())), figure])

    def _stack(self, plot: Callable[..., go.Figure]) -> tuple[int, ...]:
        """The layers and heads of the transformer that a figure shows; nothing if there is none."""
        for record in self.attention.objects[:1]:
            weights = record.neighbors if plot in (plot_neighbors, plot_neighbor_heads) else record.target
            if weights is not None:
                return weights.shape[:2]
        return ()
