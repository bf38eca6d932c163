"""A checkpoint's settings, as a config that whatever else is on the command line overrides."""

import re
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer, callbacks

from densecap3d import training
from densecap3d.checkpoints.format import Checkpoint
from densecap3d.checkpoints.rebuild import defined_in, module_class
from densecap3d.checkpoints.settings import arguments
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.objectives import SelfCritical
from densecap3d.training.compilation import Compilation
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.folder import home_of
from densecap3d.training.provenance import DATA_PATHS
from densecap3d.training.record import RECIPE_OPTIONS
from densecap3d.training.saving import Saving
from densecap3d.training.schedule import Schedule
from densecap3d.training.weights import accepted_settings

SECTIONS = {
    "schedule": Schedule,
    "scst": SelfCritical,
    "evaluation": Evaluation,
    "saving": Saving,
    "compile": Compilation,
}
"""What a checkpoint brings beside `model`, `data` and `trainer`. It must never turn on uploads."""


def saved_config(checkpoint: Checkpoint, command: str, given: str) -> dict[str, Any]:
    """The config for a command whose flags and configs have the text `given`.

    Every value is checked against its type first, so that the parser imports nothing on its word.
    """
    info, run = checkpoint.info, checkpoint.info.run
    with checkpoint.reading_settings():
        kind, beside = module_class(info), _config_beside(checkpoint)
        model = accepted_settings(kind, info.settings)
        if command == "fit":
            model |= {name: path for name, path in run.get("files", {}).items() if name in kind.data_files}
        config = {name: run[name] for name in SECTIONS if name in run}
        paths = {name: value for name, value in beside.get("data", {}).items() if name in DATA_PATHS}
        config["data"] = data = paths | run.get("data", {})
        if (
            not Path(str(data.get("cache"))).expanduser().is_dir()
        ):  # another machine's, which must not be created
            data.pop("cache", None)
        for name, values in config.items():
            arguments((SECTIONS | {"data": ScanDataModule})[name], values)
        arguments(kind, model)
        if command in ("validate", "test"):
            config["evaluation"] = config.get("evaluation", {}) | {"cut": None, "blind_control": False}
        if command == "fit":
            config["trainer"] = _recipe_options(run.get("trainer") or beside.get("trainer", {}), given)
        home = defined_in(kind) or training.__name__  # as configs spell it
        config["model"] = {"class_path": f"{home}.{kind.__qualname__}", "init_args": model}
        return config | {"seed_everything": int(run.get("seed_everything") or 0)}


def _config_beside(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings of the run in whose folder a checkpoint lies. One from Python has no `config.yaml`."""
    if (home := home_of(checkpoint)) and (path := home / "config.yaml").is_file():
        try:
            return dict(yaml.safe_load(path.read_bytes()))
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not valid YAML: {error}") from None
    if home and checkpoint.path.name != "last.ckpt" and (path := home / "checkpoints/last.ckpt").is_file():
        return Checkpoint.read(path).info.run
    return {}


def _recipe_options(saved: dict[str, Any], given: str) -> dict[str, Any]:
    """The trainer's options that belong to the run, and Lightning's own callbacks, unless given again."""
    options = {name: saved[name] for name in RECIPE_OPTIONS if saved.get(name) is not None}
    if isinstance(saved.get("devices"), int):
        options["devices"] = saved["devices"]
    arguments(Trainer, options)
    listed, stock = saved.get("callbacks") or [], []
    for one in listed if isinstance(listed, list) else [listed]:
        package, _, name = one["class_path"].rpartition(".")
        own = package.startswith(callbacks.__name__) and name in callbacks.__all__
        if own and "init_args" in one and not re.search(rf"\b{name}\b", given):
            values = {key: value for key, value in one["init_args"].items() if not _is_path(key, value)}
            arguments(getattr(callbacks, name), values)
            stock.append({"class_path": f"{callbacks.__name__}.{name}", "init_args": values})
    return options | ({"callbacks": stock} if stock else {})


def _is_path(name: str, value: Any) -> bool:
    """Whether a callback's argument could send its files out of the run's folder."""
    return name == "dirpath" or (
        name == "filename" and (".." in str(value) or Path(str(value)).is_absolute())
    )
