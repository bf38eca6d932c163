"""`fit`, `validate`, `test`, `predict` and `prepare`, on LightningCLI."""

import argparse
import json
import os
from pathlib import Path
from typing import Any, NoReturn

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from densecap3d import training
from densecap3d.cli.configs import expand, options
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.inference.published import open_weights
from densecap3d.structures.errors import InputError
from densecap3d.training import CaptioningModule
from densecap3d.training.checkpoints import Checkpoint
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.folder import RunFolder
from densecap3d.training.saving import Saving
from densecap3d.training.schedule import Schedule
from densecap3d.training.scst import SelfCritical
from densecap3d.training.tracking import Tracking, under_agent
from densecap3d.training.trainer import DEFAULTS, make_trainer

SAVED_CALLBACKS = {"schedule": Schedule, "scst": SelfCritical, "evaluation": Evaluation, "saving": Saving}
SAVED_SECTIONS = ("seed_everything", "data", *SAVED_CALLBACKS)  # those that can name no class
CALLBACKS = SAVED_CALLBACKS | {"wandb": Tracking}  # a checkpoint must never turn on uploads


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """One message, without the pages of usage."""
        if not self.exit_on_error:
            super().error(message, ex)
        raise InputError(message) from ex


class CLI(LightningCLI):
    """Parses one command's settings and builds its model, data and trainer."""

    def __init__(self, command: str, args: list[str]) -> None:
        self.command = command
        super().__init__(
            CaptioningModule,
            ScanDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults=DEFAULTS,
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={"prog": f"densecap3d {command}"},
            args=args,
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key, callback in CALLBACKS.items():
            parser.add_class_arguments(callback, key)
        parser.add_argument("--ckpt_path", type=Path | None, help="The checkpoint to resume or to evaluate.")
        parser.add_argument("--base", help=argparse.SUPPRESS)  # `expand` has seen to it

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)
        self.config.pop("base", None)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        recipe = self.config.clone()
        if self.command == "fit":  # or the saved config would go back into this run's folder
            recipe["ckpt_path"] = None
        text = self.parser.dump(recipe, skip_none=False)
        self.model.run_config = {
            key: value for key, value in yaml.safe_load(text).items() if key in SAVED_SECTIONS
        }
        settings, checkpoint = dict(self.config_init["trainer"]), self.config["ckpt_path"]
        continues = (
            self.command == "fit" and checkpoint and checkpoint.resolve().match("checkpoints/last.ckpt")
        )
        folder = RunFolder(
            Path(settings["default_root_dir"]), checkpoint.resolve().parents[1] if continues else None, text
        )
        return make_trainer(**{key: self.config_init[key] for key in CALLBACKS}, folder=folder, **settings)


def saved_settings(checkpoint: Checkpoint) -> str:
    """A checkpoint's settings as a config, which whatever else is on the command line overrides."""
    info, kind = checkpoint.info, type(CaptioningModule.from_checkpoint(checkpoint))  # which checks it
    home = training.__name__ if info.model in training.__all__ else kind.__module__  # as configs spell it
    model = {"class_path": f"{home}.{kind.__qualname__}", "init_args": info.settings}
    return json.dumps({key: info.run[key] for key in SAVED_SECTIONS if key in info.run} | {"model": model})


def parse(command: str, args: list[str]) -> CLI:
    """Build what the arguments ask for, on top of the settings in their checkpoint."""
    given = dict(options(args))
    if (path := given.get("--ckpt_path")) is None or path == "null":
        return CLI(command, args)
    checkpoint = Checkpoint.read(Path(path))
    if "--config" in given and checkpoint.info.model not in CaptioningModule.models:
        CLI(command, args)  # imports a model from outside the package
    saved = f"--config={saved_settings(checkpoint)}"
    try:
        return CLI(command, [saved, *args])
    except InputError:
        if "--config" in given:  # the likeliest cause is that it is another model's
            CLI(command, args).model.adopt(checkpoint)
        raise


def plainest(error: BaseException) -> InputError:
    """A constructor's own message, where the parser has wrapped it in the types and values that it tried."""
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    return next((cause for cause in chain[::-1] if isinstance(cause, InputError)), InputError(str(error)))


def run(command: str, args: list[str]) -> None:
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")  # about Lightning's use of it
    try:
        cli = parse(command, expand(args))
    except (MisconfigurationException, ValueError) as error:
        raise plainest(error) from None
    model, data, resumed = cli.model, cli.datamodule, cli.config["ckpt_path"]
    assert isinstance(model, CaptioningModule)
    if resumed:
        model.init_from = None
    elif model.init_from:
        model.initial = open_weights(model.init_from)
    elif command not in ("fit", "prepare"):
        raise InputError(f"{command} needs weights: give --ckpt_path")

    if command == "prepare":
        model.open_data(data, cli.config_init["schedule"].active)
        rank_zero_info(f"The data is sound, and its cache is ready in {cli.config['data']['cache']}")
    else:
        quiet = {
            "validate": {"verbose": False},
            "test": {"verbose": False},
            "predict": {"return_predictions": False},
        }
        try:
            getattr(cli.trainer, command)(model, datamodule=data, ckpt_path=resumed, **quiet.get(command, {}))
        except MisconfigurationException as error:
            raise InputError(str(error)) from None
        except SystemExit:  # stopped by a signal
            if not under_agent():  # which would count early termination as a failure, and soon give up
                raise
