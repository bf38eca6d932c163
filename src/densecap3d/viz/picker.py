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
            (f"{index + 1} {found.label}: {found.sentence or 'no caption'}", index)
            for index, found in enumerate(attention.description.objects)
        ]
        self.menu = Dropdown(options=options, description="Object", layout={"width": "95%"})

    def show(self, plot: Callable[..., go.Figure]) -> None:
        """Display the menu, menus for the figure's layer and head if it takes them, and the figure.

        Where the model lacks the part, a sentence that says so takes the figure's place.
        """
        from IPython.display import display
        from ipywidgets import Dropdown, HBox, VBox

        parameters, menus = inspect.signature(plot).parameters, {}
        for name, count in zip(("layer", "head"), self._stack(plot), strict=False):
            if name in parameters:
                options = [("mean", None), *((str(position), position) for position in range(count))]
                default = parameters[name].default
                start = 0 if default is None else 1 + default % count
                menus[name] = Dropdown(options=options, index=start, description=name.title())

        def draw() -> dict[str, Any]:
            choices = {name: menu.value for name, menu in menus.items()}
            try:
                return plot(self.attention, self.menu.value or 0, **choices)._repr_mimebundle_()
            except InputError as error:
                return {"text/plain": f"Nothing to show: {error}."}

        # The figure is an ordinary output and not part of a widget, so it is saved and exported as usual.
        display(VBox([self.menu, HBox(list(menus.values()))]))
        output = display(draw(), raw=True, display_id=True)
        for menu in (self.menu, *menus.values()):
            menu.observe(lambda _: output.update(draw(), raw=True), "index")

    def _stack(self, plot: Callable[..., go.Figure]) -> tuple[int, ...]:
        """The layers and heads of the transformer that a figure shows; nothing if there is none."""
        for record in self.attention.objects[:1]:
            weights = record.neighbors if plot in (plot_neighbors, plot_neighbor_heads) else record.target
            if weights is not None:
                return weights.shape[:2]
        return ()
