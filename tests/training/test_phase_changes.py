"""Which of a phase's settings may change when a run resumes."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from densecap3d import InputError
from densecap3d.training.phases import Phase
from densecap3d.training.resuming import changes
from densecap3d.training.schedule import Progress, Schedule


def change(phase, setting, step):
    """Change a setting of a run that has taken so many steps of its second phase."""
    schedule = Schedule(Phase(epochs=1), Phase(epochs=2), Phase(epochs=1))
    schedule.progress = Progress("mle", step=step, ended={"detect": 1})
    before, after = ({"schedule": {phase: {setting: value}}} for value in ("old", "new"))
    return changes(SimpleNamespace(path=Path("last.ckpt")), before, after, schedule)


@pytest.mark.parametrize("setting", ["keep", "objectives", "optimizer"])
def test_what_a_phase_has_begun_with_stays(setting):
    with pytest.raises(InputError, match="The phase mle has begun with it"):
        change("mle", setting, step=1)
    for phase, step in (("mle", 0), ("scst", 1)):
        assert change(phase, setting, step) == {f"schedule.{phase}.{setting}": ("old", "new")}


def test_a_rate_may_change_until_its_phase_is_over():
    assert change("mle", "lr", step=1) == {"schedule.mle.lr": ("old", "new")}
    with pytest.raises(InputError, match="The phase detect is over"):
        change("detect", "lr", step=1)
