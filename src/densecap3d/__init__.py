"""3D dense captioning: box every object of an indoor scan and describe it in a sentence."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.3.0.dev0"
__all__ = ["InputError", "load", "metrics", "ops", "read_annotations", "read_scan", "viz"]

# Has PyTorch ask for huge pages for large CPU tensors, whose page faults can otherwise take half of a step.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Imported on first use, so that the command line starts without PyTorch.
_HOMES = {
    "InputError": "structures.errors",
    "load": "inference.model",
    "read_annotations": "formats.annotations",
    "read_scan": "formats.scans",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
