"""What may change when a run resumes. Anything else would make it another run."""

import inspect
from collections.abc import Mapping
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from densecap3d.checkpoints.format import Checkpoint
from densecap3d.checkpoints.transfer import matches
from densecap3d.structures.dotted import flatten
from densecap3d.structures.errors import InputError

if TYPE_CHECKING:
    from densecap3d.training.schedule import Schedule

ANEW = "start a new run from its weights with --model.init_from"

ANY_TIME = (
    *(f"data.{name}" for name in ("scans", "annotations", "cache", "multiview", "source*", "workers")),
    *("data.eval_batch_size", "data.predict_split", "saving.*", "compile.*"),
    *("evaluation.meteor", "evaluation.blind_control", "evaluation.examples", "evaluation.cut"),
    "evaluation.cross_entropy",
    *("trainer.callbacks", "trainer.log_every_n_steps", "trainer.precision", "machine.*"),
)
"""Settings that leave the recipe alone. Other paths must hold the same data."""

WHILE_TRAINING = (
    *(f"schedule.{name}" for name in ("weight_decay", "decoupled", "clip", "validate_every", "order")),
    "schedule.norm_batches",
    *(
        f"trainer.{name}"
        for name in ("accumulate_grad_batches", "devices", "num_nodes", "limit_train_batches")
    ),
    *(
        "trainer.deterministic",
        "trainer.benchmark",
        "model.loss.*",
        "model.objectives.*",
        "model.detection_loss.*",
    ),
)
"""Settings that take effect from the next step on, as do those of the present and later phases."""


def check_resumable(checkpoint: Checkpoint, present: set[str], averages: bool) -> None:
    """Refuse a checkpoint that cannot go on with the callbacks of these state keys."""
    content, path = checkpoint.content, checkpoint.path
    if "optimizer_states" not in content or "Schedule" not in content.get("callbacks", {}):
        raise InputError(f"{path} cannot resume a run: use that run's last.ckpt, or {ANEW}")
    stateful = [*content["callbacks"], *content["callbacks"]["Schedule"].get("stoppers", ())]
    lost = [
        key
        for key in stateful
        if key not in present and not key.startswith(("ModelCheckpoint", "Spike", "Timer"))
    ]
    if lost := lost + ["WeightAveraging"] * ("averaging_state" in content and not averages):
        raise InputError(f"{path} is from a run with the callback {lost[0]}: give it again, or {ANEW}")


def changes(
    checkpoint: Checkpoint, before: Mapping[str, Any], after: Mapping[str, Any], schedule: "Schedule"
) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each setting that differs; or an error, if it could not take effect."""
    old, new, progress = _spelt_out(before), _spelt_out(after), schedule.progress
    if gone := {progress.phase, *progress.ended} - schedule.phases.keys():
        raise InputError(
            f"{checkpoint.path} is from a run with the phase {min(gone)}: give it again, or {ANEW}"
        )
    passed = takewhile(lambda name: name != progress.phase, schedule.phases)
    if any(schedule.phases[name].epochs and name not in progress.ended for name in passed):
        raise InputError(
            f"{checkpoint.path} has reached {progress.phase}, so no phase can go before it: {ANEW}"
        )
    left, found = schedule.epochs_left(), {}
    for name in dict.fromkeys([*new, *old]):
        # Format 1 lacks the settings that came after it. Those that come and go belong to what can be added.
        optional = matches(
            name, ("schedule.extra.*", "model.objectives.*", "model.detection_loss.*", "*.optimizer*")
        )
        if old.get(name) == new.get(name) or not (optional or (name in old and name in new)):
            continue
        if reason := _refusal(name, schedule, left):
            raise InputError(
                f"{checkpoint.path} is from a run with {name} {old.get(name)}, not {new.get(name)}. "
                f"{reason}; leave it out, or {ANEW}"
            )
        found[name] = old.get(name), new.get(name)
    return found


def _spelt_out(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The flat settings, with Lightning's default for each option that a run from Python left out."""
    flat = flatten(settings)
    for option in inspect.signature(Trainer).parameters.values():
        if flat.get(f"trainer.{option.name}", "absent") is None:
            flat[f"trainer.{option.name}"] = option.default
    return flat


def _refusal(name: str, schedule: "Schedule", left: dict[str, int]) -> str | None:
    """Why a setting cannot change, given the epochs that each phase has left."""
    progress = schedule.progress
    if matches(name, ANY_TIME):
        return None
    section, phase, setting = (*name.replace("schedule.extra.", "schedule.").split(".", 2), "", "")[:3]
    if section == "schedule" and setting and phase != "optimizer":
        names = list(schedule.phases)
        if phase in progress.ended or (phase in names and names.index(phase) < names.index(progress.phase)):
            return f"The phase {phase} is over"
        begun = phase == progress.phase and (progress.epoch or progress.step)
        if begun and setting.startswith(("optimizer", "keep", "objectives")):
            return f"The phase {phase} has begun with it"
        if begun and phase not in left and (setting != "epochs" or schedule.phase.epochs < progress.epoch):
            return f"The phase {phase} has run {progress.epoch} epochs, and has none left"
        judged = progress.last.get("checkpoint", {})
        if (
            begun
            and phase not in left
            and (judged.get("phase"), judged.get("epoch")) != (phase, progress.epoch)
        ):
            return f"The phase {phase} must end with a validation, so it needs {progress.epoch + 1} epochs"
        return None
    objectives = {one for phase in left for one in schedule.phases[phase].objectives or ()}
    if section == "scst":
        return None if "scst" in objectives else "No phase of SCST is left"
    if not matches(name, WHILE_TRAINING):
        return "That would be another run"
    if name.startswith("model.loss.") and name != "model.loss.caption" and objectives == {"scst"}:
        return "Only SCST is left"
    return None if left else "The run is finished"
