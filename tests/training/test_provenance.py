"""Weights carry what made them, and the cut that their validation chose."""

import itertools

from tests.tiny import room_data, tiny_module
from tests.training.watching import Scripted

from densecap3d.checkpoints.format import Checkpoint
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule
from densecap3d.training.trainer import make_trainer


def info(folder, name):
    return Checkpoint.read(folder / f"checkpoints/{name}.ckpt").info


def test_weights_keep_the_cut_of_their_own_validation(train, rooms, tmp_path, monkeypatch):
    cuts, judged = (number / 10 for number in itertools.count(1)), []

    def detection_cut(scenes):
        judged.append([scene.objects for scene in scenes])
        return next(cuts)

    def schedule():
        return Schedule(Phase(3, 10), Phase(1, 10), validate_every=1)

    monkeypatch.setattr("densecap3d.training.evaluation.detection_cut", detection_cut)
    folder, watch = train(schedule=schedule(), evaluation=Scripted(1, 9, 2), max_epochs=3)
    assert (info(folder, "best-detect").cut, info(folder, "last").cut) == (0.2, 0.3)
    data = watch.trainer.datamodule
    assert judged[0] == [len(data.objects(name)) for name in data.scene_ids("val", described=False)]

    # Given boxes say nothing about the detector's scores, so the phase keeps the cut that it started with.
    resumed = make_trainer(schedule(), Evaluation(meteor=False), accelerator="cpu", enable_progress_bar=False)
    monkeypatch.setattr(resumed.record, "check_resumed", lambda checkpoint: None)
    resumed.evaluation.boxes = "truth"
    last = folder / "checkpoints/last.ckpt"
    resumed.fit(tiny_module("bica"), datamodule=room_data(rooms, tmp_path / "cache"), ckpt_path=last)
    assert (info(folder, "best-detect").cut, info(folder, "best-mle").cut) == (0.2, 0.2)
