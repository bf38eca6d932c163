"""Settings as the plain values that a checkpoint holds, and back.

A class stands as its `class_path` and `init_args`, as in a config. Going back imports nothing but this
package, and builds only what the type hints ask for, so a checkpoint cannot run code of its choosing.
"""

import collections.abc
import dataclasses
import inspect
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from densecap3d.structures.errors import InputError

SCALARS = (type(None), bool, int, float, str)
OWN_CLASSES = ("densecap3d.models.", "densecap3d.objectives.")


class NotImported(InputError):
    """Settings name a class that the program has not imported."""


def class_path(kind: type) -> str:
    """A class's name in a config."""
    return f"{kind.__module__}.{kind.__qualname__}"


def to_plain(value: Any, name: str = "a setting") -> Any:
    """Dictionaries, lists and scalars for dataclasses, paths, enums, classes and their partials."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, type | partial):
        return _constructor(value, name)
    if dataclasses.is_dataclass(value):
        value = {item.name: getattr(value, item.name) for item in dataclasses.fields(value) if item.init}
    if isinstance(value, Mapping):
        return {key: to_plain(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, name) for item in value]
    if isinstance(value, Path | Enum):
        return value.name if isinstance(value, Enum) else str(value)
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        return value.item()
    raise InputError(
        f"{name} is a {type(value).__name__}, which a checkpoint cannot rebuild. Take scalars, tuples and "
        "dataclasses, or a class, with its arguments in a functools.partial"
    )


def constructed_class(value: Any, name: str = "a part") -> type:
    """The class itself, or that of a partial. The command line's parser puts its own functions first."""
    calls = [value.func, *value.args] if isinstance(value, partial) else [value]
    if not isinstance(calls[-1], type) or (
        len(calls) > 1 and not calls[0].__module__.startswith("jsonargparse")
    ):
        raise InputError(f"{name} must be a class, or a partial of one with keyword arguments only")
    return calls[-1]


def _constructor(value: Any, name: str) -> dict[str, Any]:
    kind, given = constructed_class(value, name), value.keywords if isinstance(value, partial) else {}
    defaults = {}
    for parameter in inspect.signature(kind).parameters.values():
        if parameter.default is not parameter.empty:
            with suppress(InputError):
                defaults[parameter.name] = to_plain(parameter.default)
    return {"class_path": class_path(kind), "init_args": defaults | to_plain(given)}


def settings_of(instance: Any, *without: str) -> dict[str, Any]:
    """The plain arguments of one of our objects, which keeps each in the attribute of its name."""
    kind = next(base for base in type(instance).__mro__ if base.__module__.startswith("densecap3d."))
    names = inspect.signature(kind).parameters
    return {name: to_plain(getattr(instance, name), name) for name in names if name not in without}


def find_class(path: str, base: type) -> Any:
    """The imported subclass of `base` with that path."""
    if path.startswith(OWN_CLASSES):
        with suppress(ModuleNotFoundError):
            import_module(path.rpartition(".")[0])
    known = [base]
    for kind in known:
        known += kind.__subclasses__()
    if found := [kind for kind in known if class_path(kind) == path]:
        return found[-1]
    raise NotImported(f"{path} is no {base.__name__} that has been imported")


def arguments(kind: type, values: Any) -> dict[str, Any]:
    """The arguments of a class's constructor, from plain values."""
    if not isinstance(values, dict):
        raise TypeError(f"the settings of {kind.__name__} are {values!r:.60}")
    hints: dict[str, Any] = {}
    for base in reversed(kind.__mro__):  # a constructor may pass keywords on to its parent's
        with suppress(NameError, TypeError):
            hints |= typing.get_type_hints(base if dataclasses.is_dataclass(base) else base.__init__)  # type: ignore[misc]
    named = {name for base in kind.__mro__ for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    # What `**kwargs` hands to some other class may be taken for a path to import, if it is text.
    built = {}
    for name, value in values.items():
        try:
            built[name] = from_plain(hints.get(name, Any if name in named else float), value)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
    return built


def from_plain(hint: Any, value: Any) -> Any:
    """Undo `to_plain`. A value that is not of the hinted type is a `TypeError`."""
    origin, options = get_origin(hint) or hint, get_args(hint)
    if value is None:
        return None
    if origin in (types.UnionType, typing.Union):
        for option in options:
            with suppress(TypeError):
                return from_plain(option, value)
    elif origin is Literal:
        if value in options:
            return value
    elif hint is Any:
        if "class_path" not in repr(value):
            return value
    elif origin in (collections.abc.Callable, type):
        if options and isinstance(value, dict):
            kind = find_class(str(value["class_path"]), get_origin(options[-1]) or options[-1])
            return kind if origin is type else partial(kind, **arguments(kind, value.get("init_args", {})))
    elif origin in (tuple, list, collections.abc.Sequence):
        if isinstance(value, list):
            fixed = origin is tuple and options and options[-1] is not ...
            hints = options if fixed else [next(iter(options), Any)] * len(value)
            return (list if origin is list else tuple)(map(from_plain, hints, value))
    elif origin in (dict, collections.abc.Mapping):
        if isinstance(value, dict):
            return {key: from_plain(options[1] if options else Any, item) for key, item in value.items()}
    elif origin in (*SCALARS, Path):
        if isinstance(value, {float: int | float, Path: str}.get(origin, origin)):  # type: ignore[arg-type]
            return Path(value) if origin is Path else value  # type: ignore[arg-type]
    elif origin is timedelta:
        if isinstance(value, str):  # which only the command line's parser writes, and reads
            return value
    elif isinstance(origin, type) and issubclass(origin, Enum):
        return origin[value]
    elif isinstance(origin, type) and isinstance(value, dict):
        if "class_path" in value:
            origin, value = find_class(str(value["class_path"]), origin), value.get("init_args", {})
        return origin(**arguments(origin, value))
    raise TypeError(f"{value!r:.60} is no {getattr(hint, '__name__', hint)}")
