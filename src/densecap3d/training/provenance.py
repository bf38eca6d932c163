"""What a run's weights and results say about how they were made. None of it holds a path."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from densecap3d.checkpoints.format import Checkpoint
from densecap3d.checkpoints.settings import constructed_class
from densecap3d.data.cache import digest
from densecap3d.formats.results import UNKNOWN
from densecap3d.structures.dotted import flatten

DATA_PATHS = ("scans", "annotations", "cache", "multiview", "source")


def provenance(
    settings: Mapping[str, Any],
    changes: Mapping[str, list[dict[str, Any]]],
    *,
    data: str,
    start: str | None,
    code: str | None,
) -> dict[str, Any]:
    """The entry of that name in a checkpoint and in results.

    Args:
        settings: The run's settings, by section.
        changes: By setting, the changes that were made on resuming.
        data: The fingerprint of all that the run read.
        start: The digest of the weights that it started from, if there were any.
        code: The digest of the user's own code, if there is any.
    """
    recipe = without_paths(settings)
    seed, machine = recipe.pop("seed_everything"), recipe.pop("machine")
    recipe["model"] = {name: value for name, value in recipe["model"].items() if name != "init_from"}
    callbacks = _hidden_arguments(recipe["trainer"]["callbacks"])
    recipe["trainer"] = recipe["trainer"] | {"callbacks": callbacks}

    public = {*flatten(recipe), "code", "machine.precision"}
    changes = {name: history for name, history in changes.items() if name in public}
    if "trainer.callbacks" in changes:
        changes["trainer.callbacks"] = [{"step": change["step"]} for change in changes["trainer.callbacks"]]
    return {
        "data": data,
        "recipe": recipe,
        "changes": changes,
        "precision": machine["precision"],
        "seed": seed,
        "start": start,
        "code": code,
    }


def without_paths(sections: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings without the places of its data and of a file of boxes."""
    data = {name: value for name, value in sections["data"].items() if name not in DATA_PATHS}
    boxes = "truth" if sections["evaluation"]["boxes"] == "truth" else None
    return {**sections, "data": data, "evaluation": sections["evaluation"] | {"boxes": boxes}}


def start_of_resumed(checkpoint: Checkpoint, settings: Mapping[str, Any] | None) -> str | None:
    """What the run in a checkpoint started from, given the `settings` that it holds from format 2 on."""
    if checkpoint.info.provenance:
        return checkpoint.info.provenance["start"]
    from_scratch = settings is not None and settings["model"]["init_from"] is None
    return None if from_scratch else UNKNOWN


def classes_in(values: Iterable[Any]) -> Iterator[type]:
    """The classes that these settings are, name, or hold as arguments."""
    for value in values:
        if isinstance(value, partial):
            yield constructed_class(value)
            yield from classes_in(value.keywords.values())
        elif isinstance(value, Mapping | list | tuple):
            yield from classes_in(value.values() if isinstance(value, Mapping) else value)
        else:
            yield value if isinstance(value, type) else type(value)


def _hidden_arguments(callbacks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Any argument of a callback may be a path, so a digest stands for them."""
    return [{"class": one["class_path"], "arguments": digest(one.get("init_args"))} for one in callbacks]
