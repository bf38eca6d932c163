"""Finding configs by name, reading them strictly, and the configs that they build on."""

import ast
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import yaml

from densecap3d.formats.textfiles import read_text
from densecap3d.structures.errors import InputError

SHIPPED = Path(str(files("densecap3d.configs")))
MOST_SETTINGS = 10_000
FIRST_FORMAT_HEADER = "# lightning.pytorch=="
FIRST_FORMAT_UPLOADS = {"wandb.captions": "100", "wandb.scenes": "2"}
"""The defaults that a run's `config.yaml` of format 1 spells out, though nobody asked for those uploads."""


class Config(NamedTuple):
    """A config file, read."""

    path: Path
    text: str  # its settings, without the blank keys
    bases: list[str]
    blank: list[str]  # the dotted keys that have nothing after them


def read_config(path: Path) -> Config:
    """Read a file. A key that stands twice is refused, and one with nothing under it is left out."""
    source, seen, blank = read_text(path), set[str](), list[str]()
    dropped = FIRST_FORMAT_UPLOADS if source.startswith(FIRST_FORMAT_HEADER) else {}

    def cleaned(node: yaml.Node, prefix: str) -> yaml.Node:
        if isinstance(node, yaml.SequenceNode):
            return yaml.SequenceNode(
                node.tag, [cleaned(item, f"{prefix}{row}.") for row, item in enumerate(node.value)]
            )
        if len(seen) > MOST_SETTINGS:
            raise InputError(f"{path} holds more than {MOST_SETTINGS:,} settings")
        if not isinstance(node, yaml.MappingNode):
            seen.add(prefix)
            return node
        kept = []
        for key, value in node.value:
            if (name := f"{prefix}{key.value}") in seen:
                raise InputError(f"{path}, line {key.start_mark.line + 1}: {name} stands twice. Keep one")
            seen.add(name)
            value = cleaned(value, f"{name}.")
            if value.value == "" and value.tag.endswith(":null"):
                blank.append(name)
            elif not (
                value.value == dropped.get(name) or (isinstance(value, yaml.MappingNode) and not value.value)
            ):
                kept.append((key, value))
        return yaml.MappingNode(node.tag, kept)

    try:
        if not isinstance(root := yaml.compose(source, yaml.SafeLoader), yaml.MappingNode):
            raise InputError(f"{path} holds no settings")
        text = yaml.serialize(cleaned(root, ""))
        names = yaml.safe_load(text).get("base") or []
    except (yaml.YAMLError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not valid YAML: {cause}") from None
    return Config(path, text, [str(name) for name in (names if isinstance(names, list) else [names])], blank)


def find_config(name: str, beside: Path = Path()) -> Path:
    """The file of that name, or else the shipped config, with or without `.yaml`."""
    for path in (beside / name, SHIPPED / name, SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path
    shipped = ", ".join(sorted(path.name for path in SHIPPED.glob("*.yaml")))
    raise InputError(
        f"there is no config {name}; the shipped ones are {shipped}, and those in ablations/ and small/"
    )


def with_bases(path: Path, seen: tuple[Path, ...] = ()) -> list[Config]:
    """The config's `base`, one or a list, each after its own bases; and then the config itself."""
    if path.resolve() in seen:
        raise InputError(f"{path} is its own base")
    config = read_config(path)
    bases = (find_config(name, path.parent) for name in config.bases)
    return [*(one for base in bases for one in with_bases(base, (*seen, path.resolve()))), config]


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


def expand(args: Sequence[str]) -> list[str | Config]:
    """Arguments for the parser: configs as they were read, and Python's `None` as YAML's.

    A config comes after its bases. Those whose text was read before, under whatever path, are left out, so
    that configs with one base combine.
    """
    expanded: list[str | Config] = []
    read: set[str] = set()
    for name, value in options(args):
        if value is None:
            expanded.append(name)
        elif name in ("-c", "--config"):
            *bases, own = with_bases(find_config(value))
            for config in (*bases, own):
                if config is own or config.text not in read:
                    expanded.append(config)
                    read.add(config.text)
        else:
            expanded.append(f"{name}={_as_yaml(value)}")
    return expanded


def _as_yaml(value: str) -> str:
    """A sweep agent writes values with `str`. YAML reads all of that but `None`, alone or nested."""
    if "None" in value:
        with suppress(SyntaxError, TypeError, ValueError, RecursionError):
            return json.dumps(ast.literal_eval(value))
    return value
