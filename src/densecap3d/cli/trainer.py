"""`fit`, `validate`, `test`, `predict` and `prepare`, on LightningCLI."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from densecap3d.checkpoints.format import Checkpoint
from densecap3d.checkpoints.published import open_weights
from densecap3d.checkpoints.transfer import check_same_network
from densecap3d.cli.configs import Config, expand, options, read_config
from densecap3d.cli.imports import import_modules
from densecap3d.cli.saved import SECTIONS, saved_config
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.data.summary import print_classes
from densecap3d.structures.dotted import flatten
from densecap3d.structures.errors import InputError
from densecap3d.training import CaptioningModule
from densecap3d.training.folder import newest_checkpoint
from densecap3d.training.options import DEFAULTS
from densecap3d.training.preparation import initial_weights, open_training_data
from densecap3d.training.record import CONFIG_HEADER
from densecap3d.training.tracking import Tracking, under_agent
from densecap3d.training.trainer import CaptionTrainer

ELSEWHERE = {
    "--optimizer": "schedule.optimizer",
    "--lr_scheduler": "the rates of schedule.<phase>",
    "--base": "it as a --config",
}
"""Options that the parser knows, and what takes their place."""


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """One message, without the pages of usage."""
        if not self.exit_on_error:
            super().error(message, ex)
        raise InputError(message) from ex


class CLI(LightningCLI):
    """Parses one command's settings and builds its model, data and trainer."""

    trainer: CaptionTrainer
    model: CaptioningModule
    datamodule: ScanDataModule

    def __init__(self, command: str, args: Sequence[str | Config]) -> None:
        self.command, self.configs = command, [arg for arg in args if isinstance(arg, Config)]
        self.checkpoint: Checkpoint | None = None
        super().__init__(
            CaptioningModule,
            ScanDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults=DEFAULTS,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={
                "prog": f"densecap3d {command}",
                "allow_abbrev": False,
                "dump_header": [CONFIG_HEADER],
            },
            args=[arg if isinstance(arg, str) else f"--config={arg.text}" for arg in args],
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key, section in (SECTIONS | {"wandb": Tracking}).items():
            parser.add_class_arguments(section, key)
        parser.add_argument(
            "--ckpt_path", type=Path | None, help="The checkpoint to resume or to evaluate, or `last`."
        )
        parser.add_argument(
            "--import", metavar="MODULE", help="Import your module with the checkpoint's classes."
        )
        parser.add_argument("--base", help=argparse.SUPPRESS)  # `expand` has seen to it

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)
        for name in ("base", "import"):
            self.config.pop(name, None)
        for config in self.configs:
            for name in config.blank:
                value = self.config.get(name, self.config.get(name.replace("model.", "model.init_args.", 1)))
                if value is not None and not isinstance(value, Namespace | dict):
                    raise InputError(
                        f"{config.path}: {name} has no value. Give it one, or null, or remove the line"
                    )

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        recipe = self.config.clone()
        if self.command == "fit":  # or the saved config would go back into this run's folder
            recipe["ckpt_path"] = None
        config = yaml.safe_load(self.parser.dump(recipe, skip_none=False, skip_validation=True))
        config.pop("import", None)
        sections = {key: self.config_init[key] for key in (*SECTIONS, "wandb")}
        return CaptionTrainer(**sections, config=config, **self.config_init["trainer"])


def parse(command: str, args: Sequence[str]) -> CLI:
    """Build what the arguments ask for, on top of the settings in their checkpoint."""
    pairs, expanded = list(options(args)), expand(args)
    import_modules(value for name, value in pairs if name == "--import" and value)
    for name, _ in pairs:
        if ours := ELSEWHERE.get(name.partition(".")[0]):
            raise InputError(f"{name} is not used: set {ours}")
    configs = [arg for arg in expanded if isinstance(arg, Config)]
    contents = [yaml.safe_load(config.text) for config in configs]
    import_modules(str(content["import"]) for content in contents if content.get("import"))
    named = next(filter(None, (content.get("ckpt_path") for content in reversed(contents))), None)
    if (path := dict(pairs).get("--ckpt_path", named)) == "":
        raise InputError("--ckpt_path is empty: give a checkpoint, or leave it out")
    if path == "last":
        path = newest_checkpoint(_root(expanded), "fit" if command == "prepare" else command)
        expanded.append(f"--ckpt_path={path or 'null'}")
    if path in (None, "null"):
        if not (configs or any(name.startswith(("--model", "-h", "--help", "--print")) for name, _ in pairs)):
            needed = (
                "a --config, such as bica.yaml"
                if command in ("fit", "prepare")
                else "weights: give --ckpt_path"
            )
            raise InputError(f"{command} needs {needed}")
        return CLI(command, expanded)
    checkpoint = open_weights(Path(path))
    if configs or "--model" in dict(pairs):
        _check_named_model(command, expanded, checkpoint)
    given = " ".join(arg if isinstance(arg, str) else arg.text for arg in expanded)
    cli = CLI(command, [f"--config={json.dumps(saved_config(checkpoint, command, given))}", *expanded])
    cli.checkpoint = checkpoint
    return cli


def _root(args: Sequence[str | Config]) -> Path:
    """The `trainer.default_root_dir` that the arguments set. The parser may need a checkpoint from there."""
    root = None
    for arg in args:
        if isinstance(arg, Config):
            settings = flatten(yaml.safe_load(arg.text))
        else:
            name, _, value = arg.removeprefix("--").partition("=")
            settings = {name: None if value == "null" else value}
            if name == "trainer":  # the whole section, as a file or as text
                section = read_config(Path(value)).text if Path(value).is_file() else value
                settings = flatten({name: yaml.safe_load(section)})
        root = settings.get("trainer.default_root_dir", root)
    return Path(str(root or DEFAULTS["default_root_dir"]))


def _check_named_model(command: str, args: Sequence[str | Config], checkpoint: Checkpoint) -> None:
    """Import the classes that the arguments name, and refuse a model that the weights do not fit."""
    try:
        model = CLI(command, args).model
    except (ValueError, MisconfigurationException):  # an overlay's settings need the checkpoint's model
        return
    if type(model) is not CaptioningModule and type(model).__name__ != checkpoint.info.model:
        check_same_network(model.info(), checkpoint)


def plainest(error: BaseException) -> InputError:
    """A constructor's own message, where the parser has wrapped it in the types and values that it tried."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    return next((cause for cause in chain[::-1] if isinstance(cause, InputError)), InputError(str(error)))


def run(command: str, args: list[str]) -> None:
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")  # about Lightning's use of it
    try:
        cli = parse(command, args)
    except (MisconfigurationException, ValueError) as error:
        raise plainest(error) from None
    model, data, trainer = cli.model, cli.datamodule, cli.trainer
    if command == "prepare":
        initial_weights(model)
        open_training_data(model, data, [phase.reads_captions for phase in trainer.schedule.active.values()])
        print_classes(data)
        rank_zero_info(f"The data is sound, and its cache is ready in {data.cache}")
        return
    quiet = {"fit": {}, "predict": {"return_predictions": False}}.get(command, {"verbose": False})
    try:
        getattr(trainer, command)(model, datamodule=data, ckpt_path=cli.checkpoint, **quiet)
    except MisconfigurationException as error:
        raise InputError(str(error)) from None
    except SystemExit:  # stopped by a signal
        if not under_agent():  # which would count early termination as a failure, and soon give up
            raise
