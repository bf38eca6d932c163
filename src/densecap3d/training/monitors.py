"""Lightning's callbacks that watch a logged number, which only some phases log."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from densecap3d.structures.errors import InputError

if TYPE_CHECKING:
    from densecap3d.training.schedule import Schedule


class Monitors:
    """Lets `ModelCheckpoint` act only on fresh values, and `EarlyStopping` end a phase and not the run."""

    def __init__(self, schedule: "Schedule") -> None:
        self.schedule, trainer = schedule, schedule.trainer
        taken = [one for one in trainer.callbacks if isinstance(one, EarlyStopping)]
        trainer.callbacks = [one for one in trainer.callbacks if one not in taken]
        self.stoppers = {stopper: stopper.state_dict() for stopper in taken}  # each with its first state
        self.savers: dict[ModelCheckpoint, int] = {
            one: one.save_top_k for one in trainer.checkpoint_callbacks if isinstance(one, ModelCheckpoint)
        }
        watching: list[EarlyStopping | ModelCheckpoint] = [*self.stoppers, *self.savers]
        for callback in watching:
            self._check(callback.monitor or "", type(callback).__name__)
        for saver in self.savers:  # Lightning would let these wait for a validation, which few epochs have
            trains = saver.monitor is None or saver.monitor.partition("/")[0] in schedule.phases
            if trains and saver._save_on_train_epoch_end is None:
                saver._save_on_train_epoch_end = True

    def state_dict(self) -> dict[str, Any]:
        """The stoppers' counts."""
        return {stopper.state_key: stopper.state_dict() for stopper in self.stoppers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Their patience stays what it is set to."""
        for stopper in self.stoppers:
            if stopper.state_key in state:
                stopper.load_state_dict(state[stopper.state_key] | {"patience": stopper.patience})

    def follow_folder(self, states: dict[str, Any], folder: Path) -> None:
        """Spell the saved rankings' paths anew, for savers that write to the `folder` of the resumed file.

        Lightning drops a ranking whose folder is spelt differently, as a relative or a moved one is.
        """
        for saver in self.savers:
            state = states.get(saver.state_key)
            if state and Path(saver.dirpath or "").resolve() == folder.resolve():
                states[saver.state_key] = _moved(state, str(saver.dirpath))

    def reset(self) -> None:
        """Each phase has its own best score and its own patience."""
        for stopper, first in self.stoppers.items():
            stopper.load_state_dict(first)

    def enter(self) -> None:
        """Pause the savers whose number the present phase does not log."""
        for saver, count in self.savers.items():
            saver.save_top_k = count if self._logs(self.schedule.progress.phase, saver.monitor or "") else 0

    def close(self) -> None:
        """Give the callbacks back to the trainer as they came."""
        self.schedule.trainer.callbacks = [*self.schedule.trainer.callbacks, *self.stoppers]
        for saver, count in self.savers.items():
            saver.save_top_k = count

    def may_stop(self) -> bool:
        """Whether a training term could end the phase with the coming epoch, which then must validate."""
        return any(
            stopper.wait_count + 1 >= stopper.patience
            or (stopper.stopping_threshold, stopper.divergence_threshold) != (None, None)
            for stopper in self.stoppers
            if stopper.monitor.startswith(f"{self.schedule.progress.phase}/")
        )

    def stop_phase(self, validated: bool) -> bool:
        """Whether a stopper has run out of patience, at the end of an epoch."""
        trainer, module, phase = self.schedule.trainer, self.schedule.module, self.schedule.progress.phase
        stopping, trainer.should_stop = trainer.should_stop, False
        for stopper in self.stoppers:
            fresh = validated or stopper.monitor.startswith(f"{phase}/")
            if fresh and self._logs(phase, stopper.monitor):
                if stopper.strict and stopper.monitor not in trainer.callback_metrics:
                    logged = ", ".join(trainer.callback_metrics)
                    raise InputError(f"EarlyStopping monitors {stopper.monitor}, but {phase} logs {logged}")
                stopper.on_validation_end(trainer, module)  # it checks in one of the two
                stopper.on_train_epoch_end(trainer, module)
        stopping, trainer.should_stop = trainer.should_stop, stopping
        return stopping

    def _logs(self, phase: str, monitor: str) -> bool:
        prefix, _, name = monitor.partition("/")
        if prefix == "val" and (
            "@" in name or f"{name}@0.5" in self.schedule.trainer.evaluation.score_names(True)
        ):
            return name in self.schedule.trainer.evaluation.score_names(
                self.schedule.phases[phase].reads_captions
            )
        return prefix == phase or prefix not in self.schedule.phases

    def _check(self, monitor: str, owner: str) -> None:
        if not any(self._logs(phase, monitor) for phase in self.schedule.active):
            raise InputError(
                f"{owner} monitors {monitor}, which no phase logs; try val/map@0.5 or <phase>/loss"
            )


def _moved(state: dict[str, Any], folder: str) -> dict[str, Any]:
    """The state of a `ModelCheckpoint` whose files now lie in this folder."""

    def moved(path: str) -> str:
        return path.replace(state["dirpath"], folder, 1)

    paths = ("dirpath", "best_model_path", "kth_best_model_path", "last_model_path")
    ranking = {moved(path): score for path, score in state["best_k_models"].items()}
    return state | {name: moved(state[name]) for name in paths} | {"best_k_models": ranking}
