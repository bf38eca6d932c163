"""A figure as a PNG file. It needs the `figures` extra, and Chrome or Chromium."""

from io import BytesIO
from pathlib import Path

import plotly.graph_objects as go
from PIL import Image, ImageOps

from densecap3d.formats.atomic import atomic_path
from densecap3d.structures.errors import InputError


def write_png(path: Path | str, figure: go.Figure, scale: float = 3) -> None:
    """Save a figure without its white margins or its slider, using no network.

    Args:
        path: The `.png` file to write.
        figure: What a `plot_` function returned, with any changes of yours.
        scale: Pixels of the file per pixel of the figure.

    Example:
        `viz.write_png("o4c.png", viz.plot_o4c(attention, 0))`
    """
    if Path(path).suffix.lower() != ".png":
        raise InputError(f"{path}: the name of a PNG file must end in .png")
    try:
        from kaleido import calc_fig_sync
        from kaleido.errors import ChromeNotFoundError
    except ImportError:
        raise InputError(f'writing {path} needs the figures extra: pip install ".[figures]"') from None
    still = figure.to_dict()
    still["layout"].pop("sliders", None)
    try:
        # Plotly's own `write_image` would fetch MathJax from the web.
        drawn = calc_fig_sync(still, opts={"format": "png", "scale": scale}, kopts={"mathjax": False})
    except ChromeNotFoundError:
        raise InputError(
            f"writing {path} needs Chrome or Chromium: install one, or set BROWSER_PATH"
        ) from None
    image = Image.open(BytesIO(drawn)).convert("RGB")
    with atomic_path(Path(path)) as scratch:
        ImageOps.expand(image.crop(ImageOps.invert(image).getbbox()), 8, "white").save(scratch, "PNG")
