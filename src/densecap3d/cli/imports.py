"""`--import`: the user's own modules, which a checkpoint names but never imports."""

import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from densecap3d.structures.errors import InputError


def import_modules(names: Iterable[str]) -> None:
    """Import each module or `.py` file, from the working folder too, as `python -m` would."""
    for name in names:
        path = Path(name)
        if (folder := str(path.parent.resolve())) not in sys.path:
            sys.path.append(folder)
        try:
            import_module(path.name.removesuffix(".py"))
        except ModuleNotFoundError as error:
            raise InputError(f"--import {name}: {error}. Is its folder in PYTHONPATH?") from None
