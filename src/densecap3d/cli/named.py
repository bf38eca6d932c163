"""`NAME=runs/a,runs/b` on a command line: runs under a name of the user's choosing."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from densecap3d.structures.errors import InputError


class NamedRuns(NamedTuple):
    """One argument: a name and its paths, or a single path without a name."""

    name: str | None
    paths: list[Path]


def parse_named(arguments: Sequence[str]) -> list[NamedRuns]:
    """Read arguments of the form `PATH` or `NAME=PATH[,PATH...]`. No two may have the same name.

    A path that exists is never split, so a sweep's folder `lr=0.1,seed=2` needs no escaping.
    """
    parsed = [_parse(argument) for argument in arguments]
    names = [name for name, _ in parsed if name is not None]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"the name {name!r} is given twice")
    return parsed


def _parse(argument: str) -> NamedRuns:
    if "=" not in argument or Path(argument).exists():
        return NamedRuns(None, [Path(argument)])
    name, _, listed = argument.partition("=")
    texts = [listed] if Path(listed).exists() else listed.split(",")
    if not name or not all(texts):
        raise InputError(f"{argument!r} is neither a path nor of the form NAME=PATH,PATH")
    # A shell expands no tilde after a comma.
    return NamedRuns(name, [Path(text).expanduser() for text in texts])
