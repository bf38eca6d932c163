"""Finding configs by name, and the configs that they build on."""

import ast
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import yaml

from densecap3d.structures.errors import InputError

SHIPPED = Path(str(files("densecap3d.configs")))


def find_config(name: str, beside: Path = Path()) -> Path:
    """The file of that name, or else the shipped config, with or without `.yaml`."""
    for path in (beside / name, SHIPPED / name, SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path
    shipped = ", ".join(sorted(path.name for path in SHIPPED.glob("*.yaml")))
    raise InputError(
        f"there is no config {name}; the shipped ones are {shipped}, and those in ablations/ and small/"
    )


def with_bases(path: Path, seen: tuple[Path, ...] = ()) -> list[Path]:
    """The config's `base`, one or a list, each after its own bases; and then the config itself."""
    if path.resolve() in seen:
        raise InputError(f"{path} is its own base")
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings")
    names = content.get("base") or []
    bases = (find_config(str(name), path.parent) for name in (names if isinstance(names, list) else [names]))
    return [*(one for base in bases for one in with_bases(base, (*seen, path.resolve()))), path]


def options(args: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Each `--name value`, `--name=value` or bare argument as a pair."""
    rest = list(args)
    while rest:
        name, equals, value = rest.pop(0).partition("=")
        if equals:
            yield name, value
        elif name.startswith("-") and rest and not rest[0].startswith("--"):
            yield name, rest.pop(0)
        else:
            yield name, None


def expand(args: Sequence[str]) -> list[str]:
    """Arguments for the parser: configs as paths, and Python's `None` as YAML's.

    A config comes after its bases. Those whose text was read before, under whatever path, are left out, so
    that configs with one base combine.
    """
    expanded: list[str] = []
    read: set[bytes] = set()
    for name, value in options(args):
        if value is None:
            expanded.append(name)
        elif name in ("-c", "--config"):
            own = find_config(value)
            for path in with_bases(own):
                if path is own or path.read_bytes() not in read:
                    expanded.append(f"--config={path}")
                    read.add(path.read_bytes())
        else:
            expanded.append(f"{name}={_as_yaml(value)}")
    return expanded


def _as_yaml(value: str) -> str:
    """A sweep agent writes values with `str`. YAML reads all of that but `None`, alone or nested."""
    if "None" in value:
        with suppress(SyntaxError, TypeError, ValueError):
            return json.dumps(ast.literal_eval(value))
    return value
