"""The callback that gives a run its identity: one folder, its settings, and a record of what really ran."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities import rank_zero_info

from densecap3d.checkpoints.digests import code_digest, file_digest
from densecap3d.checkpoints.format import Checkpoint
from densecap3d.checkpoints.settings import class_path, settings_of, to_plain
from densecap3d.formats.results import write_results
from densecap3d.structures.dotted import flatten
from densecap3d.structures.errors import InputError
from densecap3d.training import resuming
from densecap3d.training.callback import RunCallback, run_seed
from densecap3d.training.folder import IDENTITY, RunFolder, home_of
from densecap3d.training.options import listed
from densecap3d.training.provenance import classes_in, provenance, start_of_resumed, without_paths
from densecap3d.training.schedule import Progress
from densecap3d.training.weights import pretrained_folders

CONFIG_HEADER = "densecap3d config, format 2"
RECIPE_OPTIONS = (
    *("accumulate_grad_batches", "precision", "num_nodes", "sync_batchnorm", "deterministic", "benchmark"),
    *("limit_train_batches", "limit_val_batches", "overfit_batches", "log_every_n_steps"),
)
"""Lightning's options that belong to the run, and not to the machine or the sitting."""


class Record(RunCallback):
    """Locks the run's folder, checks a resumed run against its checkpoint, and writes the results.

    Args:
        folder: Where runs go.
        config: The command line's settings, for `config.yaml`. A run from Python has none.
    """

    def __init__(self, folder: RunFolder, config: dict[str, Any] | None = None) -> None:
        self.run_folder, self.config = folder, config or {}
        self.id = uuid4().hex
        self.home: Path | None = None  # the folder of `fit`, once it has one
        self.changes: dict[str, list[dict[str, Any]]] = {}  # by setting, those made on resuming
        self.start_digest: str | None = None  # of the weights that `fit` started from

    def sections(self) -> dict[str, Any]:
        """The run's settings but the model's, as a config spells them, read off the objects that run.

        The arguments of a user's own source and callbacks are known only from a command line.
        """
        trainer = self.trainer
        data = settings_of(self.data, "source", "classes") | {"classes": to_plain(self.data.asked_classes)}
        data["source"] = self.config.get("data", {}).get("source")
        callbacks = self.config.get("trainer", {}).get("callbacks")
        callbacks = listed(callbacks) or [
            {"class_path": class_path(type(one))} for one in trainer.added_callbacks
        ]
        options = {name: trainer.options.get(name) for name in RECIPE_OPTIONS}
        return {
            "seed_everything": run_seed(),
            "data": data,
            "schedule": settings_of(trainer.schedule),
            "scst": settings_of(trainer.scst),
            "evaluation": settings_of(trainer.evaluation),
            "saving": settings_of(trainer.saving),
            "compile": settings_of(trainer.compilation),
            "trainer": options | {"devices": trainer.num_devices, "callbacks": callbacks},
        }

    def settings(self) -> dict[str, Any]:
        """All settings that shape the run's results."""
        module = self.module
        model = {"name": type(module).__name__} | module.info().settings | self.start | self.file_digests
        return self.sections() | {"model": model, "machine": {"precision": self.trainer.precision}}

    def for_checkpoint(self, resumable: bool) -> dict[str, Any]:
        """The run's entries in a checkpoint. One of weights alone is for sharing, and holds no paths."""
        best, run = self.trainer.schedule.best, self.sections()
        if not resumable:
            run = without_paths(run)
            del run["trainer"]
        elif self.files:
            run["files"] = to_plain(self.files)
        if self.trainer.state.fn == "fit":
            origin = best.saving or best.origin("the latest weights")
        else:
            origin = {key: value for key, value in self.module.origin.items() if key != "file"}
        return {"run": run, "run_id": self.id, "origin": origin}

    def state_dict(self) -> dict[str, Any]:
        return {
            "settings": self.settings(),
            "fingerprint": self.data.fingerprint,
            "changes": self.changes,
            "folders": self.folders,
        }

    def open(self, stage: str) -> None:
        """Take the folder. Only `last.ckpt` within the folder that its run made goes on there."""
        trainer, resumed = self.trainer, self.trainer.checkpoint if stage == "fit" else None
        if resumed:
            self.home = home_of(resumed) if resumed.path.name == "last.ckpt" else None
            self.id = (self.home and resumed.info.run_id) or self.id
        outcome: Path | InputError | None = None
        if self.writes:
            try:
                outcome = self.run_folder.open(self.home if stage == "fit" else None)
            except InputError as error:
                outcome = error
        if isinstance(outcome := trainer.strategy.broadcast(outcome), InputError):
            raise outcome
        self.run_folder.path = outcome

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        module, resumed = self.module, self.trainer.checkpoint if stage == "fit" else None
        self.start = {
            "init_from": module.init_from and str(module.init_from),
            "init_captions": module.init_captions,
        }
        self.folders = pretrained_folders(to_plain(dict(module.hparams)))
        self.files = {name: getattr(module, name) for name in module.data_files if stage == "fit"}
        self.file_digests = {name: path and file_digest(Path(path)) for name, path in self.files.items()}
        self.code = self._code_digest(training=stage == "fit")
        if resumed:
            keys = {one.state_key for one in self.trainer.callbacks}
            averages = any(isinstance(one, WeightAveraging) for one in self.trainer.callbacks)
            resuming.check_resumable(resumed, keys, averages)
        self.open(stage)

    def _code_digest(self, training: bool) -> str | None:
        """That of the user's classes in the model, and in training also of their callbacks and optimisers."""
        settings = [self.module, self.module.hparams]
        if training:
            schedule = self.trainer.schedule
            optimizers = [schedule.optimizer, *(phase.optimizer for phase in schedule.phases.values())]
            settings += [self.trainer.added_callbacks, optimizers]
        return code_digest(classes_in(settings))

    def check_resumed(self, checkpoint: Checkpoint) -> None:
        """Refuse to go on with other data or settings than those that may change, and note those."""
        saved, info, schedule = (
            checkpoint.content["callbacks"].get(self.state_key, {}),
            checkpoint.info,
            self.trainer.schedule,
        )
        before = saved.get("settings") or info.run | {"model": info.settings}
        if self.module.init_from is None:  # it is not given again
            self.start = {name: before["model"].get(name, value) for name, value in self.start.items()}
            self.config.get("model", {}).get("init_args", {}).update(self.start)
        self.start_digest = start_of_resumed(checkpoint, saved.get("settings"))
        self._name_folders_again(saved.get("folders") or self._folders_in_config())
        if (saved.get("fingerprint") or self._first_fingerprint()) not in (None, self.data.fingerprint):
            raise InputError(
                f"{checkpoint.path} is from a run on other scans, captions or classes than these. "
                f"To train on these, {resuming.ANEW}"
            )
        schedule.progress = Progress(**checkpoint.content["callbacks"][schedule.state_key]["progress"])
        self.changes, step = dict(saved.get("changes", {})), checkpoint.content["global_step"]
        changes = resuming.changes(checkpoint, before, self.settings(), schedule)
        code = info.provenance.get("code", self.code)
        if not schedule.epochs_left():  # so no other code will touch the weights
            self.code = code
        if code != self.code:
            changes["code"] = code, self.code
        for name, (old, new) in changes.items():
            rank_zero_info(f"From step {step} on, {name} is {new} instead of {old}.")
            self.changes[name] = [*self.changes.get(name, ()), {"step": step, "from": old, "to": new}]

    def _name_folders_again(self, folders: dict[str, str]) -> None:
        """A checkpoint's settings have only the last part of a pretrained part's folder."""
        given_again = {part: folder for part, folder in self.folders.items() if folder != Path(folder).name}
        self.folders = folders | given_again
        for part, folder in self.folders.items() if self.config else ():
            self.config["model"]["init_args"][part]["init_args"]["name"] = folder

    def _folders_in_config(self) -> dict[str, str]:
        """Format 2 has those folders only in the run's `config.yaml`."""
        with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
            config = yaml.safe_load((self.folder / "config.yaml").read_bytes())
            return pretrained_folders(config["model"]["init_args"])
        return {}

    def _first_fingerprint(self) -> str | None:
        """Format 1 has the data's fingerprint only in the results of a run that stopped by itself."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            return json.loads((self.folder / "results.json").read_bytes())["data"]["fingerprint"]
        return None

    def begin(self) -> None:
        """Write the run's first files, once the data and the model have proved sound."""
        if self.writes:
            self.run_folder.write(IDENTITY, self.id + "\n")
            if self.config:
                self.run_folder.write(
                    "config.yaml", f"# {CONFIG_HEADER}\n" + yaml.safe_dump(self.config, sort_keys=False)
                )
            rank_zero_info(f"This run is in {self.folder}")
            for logger in self.trainer.loggers if self.trainer.enable_autolog_hparams else ():
                logger.log_hyperparams(flatten(self.settings()))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.home = self.run_folder.path
        self.module.provenance = provenance(
            self.settings(), self.changes, data=self.data.fingerprint, start=self.start_digest, code=self.code
        )
        self.begin()
        if self.writes and self.trainer.schedule.epochs_left():
            (self.folder / "results.json").unlink(missing_ok=True)  # of a sitting that this one carries on
        if trainer.world_size > 1:
            factor = trainer.world_size * trainer.accumulate_grad_batches
            sizes = [
                f"{phase.batch_size * factor} in {name}"
                for name, phase in self.trainer.schedule.active.items()
            ]
            rank_zero_info(
                f"With {trainer.world_size} devices, a step takes this many scenes: {', '.join(sizes)}."
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self.begin()

    on_test_start = on_predict_start = on_validation_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" and (results := self.trainer.evaluation.results):
            self._conclude(results | {"checkpoint": self.module.origin, "finished": True})

    on_test_end = on_validation_end

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Report the best weights of the last phase, and beside them the final ones and every phase's."""
        schedule = self.trainer.schedule
        progress, left = schedule.progress, schedule.epochs_left()
        for results in progress.best.values():
            if (name := results["checkpoint"].get("file")) and not (self.folder / name).exists():
                results["checkpoint"]["file"] = None  # it is in the folder that this run was moved from
        final = list(progress.best.values())[-1] if progress.best and not left else {}
        epochs = {
            name: count
            for name, count in (progress.ended | {progress.phase: progress.epoch}).items()
            if count
        }
        story = {"finished": not left, "epochs": epochs, "changes": self.changes}
        self._conclude(final | story | {"last": progress.last, "phases": progress.best})
        if left and self.writes:
            advice = self.trainer.saving.advice if trainer.checkpoint_callbacks else ""
            rank_zero_info(
                f"The run is unfinished: it stopped in {progress.phase}, after {progress.epoch} of its "
                f"{schedule.phase.epochs} epochs. {advice}"
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.run_folder.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.run_folder.close()

    def _conclude(self, results: dict[str, Any]) -> None:
        """Write the results with all that it takes to get them again."""
        if not self.writes:
            return
        data = {
            "fingerprint": self.data.fingerprint,
            "tokens": self.data.tokens,
            "classes": self.module.classes,
        }
        config = {name: section for name, section in self.settings().items() if name != "machine"}
        record = {
            "seed": run_seed(),
            "precision": self.trainer.precision,
            "data": data,
            "config": config,
            "code": self.code,
            "provenance": self.module.provenance,
        }
        write_results(self.folder / "results.json", results | record)
        if results["finished"]:
            self.trainer.evaluation.show(results)
            rank_zero_info(f"Results are in {self.folder / 'results.json'}")
