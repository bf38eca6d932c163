"""Digests of what made some weights, where the thing itself is large or private."""

import ast
import hashlib
import inspect
import linecache
import sys
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor
from xxhash import xxh3_128, xxh3_128_hexdigest

LIBRARIES = {"densecap3d", "jsonargparse", "lightning", "numpy", "torch", *sys.stdlib_module_names}
"""Packages whose classes turn up among the settings, and are not the user's own."""


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """A digest of the tensors' names and values, whatever file they came from."""
    digest = xxh3_128()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    """A digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()  # type: ignore[arg-type]


def code_digest(classes: Iterable[type]) -> str | None:
    """A digest of the user's modules that define these classes, or None if no class is the user's.

    It covers their base classes, and all that those modules import from their own package or from any
    other that is not installed.
    """
    defining = {base.__module__ for kind in classes for base in kind.__mro__}
    waiting = [name for name in defining if _package(name) not in LIBRARIES]
    packages = set(map(_package, waiting))
    sources: dict[str, str] = {}
    while waiting:
        name = waiting.pop()
        module = sys.modules.get(name)
        if module is None or name in sources:
            continue
        if _package(name) in packages or _is_in_a_working_tree(module):
            sources[name] = _source(module)
            waiting += _imports(module, sources[name])
    return xxh3_128_hexdigest(repr(sorted(sources.items())).encode()) if sources else None


def _package(name: str) -> str:
    return name.partition(".")[0]


def _is_in_a_working_tree(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if file is None or _package(module.__name__) in LIBRARIES:
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _source(module: ModuleType) -> str:
    """A module's text. A notebook has no file, so its cells that define its functions stand for it."""
    file = getattr(module, "__file__", None)
    if file and file.endswith(".py") and Path(file).is_file():
        with tokenize.open(file) as text:
            return text.read()
    cells = set()
    for value in list(vars(module).values()):
        for function in vars(value).values() if isinstance(value, type) else [value]:
            if inspect.isfunction(function) and function.__module__ == module.__name__:
                cells.add("".join(linecache.getlines(function.__code__.co_filename)))
    return "\n".join(sorted(cells))


def _imports(module: ModuleType, source: str) -> Iterator[str]:
    """The names that a module's import statements may refer to."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = node.module or ""
            if node.level and module.__package__:
                parent = resolve_name("." * node.level + parent, module.__package__)
            yield parent
            yield from (f"{parent}.{alias.name}" for alias in node.names)
