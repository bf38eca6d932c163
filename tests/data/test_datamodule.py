from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer
from tests.data.copies import INPUTS, assert_same_batches, opened

from densecap3d import ops
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.data.sampling import Epoch
from densecap3d.data.transforms import Augmentation
from densecap3d.structures.inputs import Grouping
from densecap3d.text.vocabulary import SPECIALS, UNK, Vocabulary

EVERYTHING = Augmentation(crop=True, mirror=True, quarter_turns=True, yaw=5, tilt=5, shift=0.5)
EPOCH = Epoch(3, 4, EVERYTHING, "per_object")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def data(rooms, cache):
    return opened(rooms, cache)


def batches(data, **changes):
    data.epoch = replace(EPOCH, **changes)
    return list(data.train_dataloader())


def points_by_scene(batches):
    return {
        name: points.tolist() for b in batches for name, points in zip(b.scene_ids, b.points, strict=True)
    }


def test_boxes_follow_their_points(data):
    cropped = 0
    for batch in batches(data, augmentation=replace(EVERYTHING, tilt=0)):
        for row, name in enumerate(batch.scene_ids):
            objects, slots = data.objects(name), batch.point_box[row]
            xyz, slots = batch.points[row, slots >= 0, :3], slots[slots >= 0]
            assert (
                len(slots)
                and ((xyz - batch.center[row, slots]).abs() <= batch.size[row, slots] / 2 + 1e-5).all()
            )
            assert batch.rest_center[row, : len(objects)].tolist() == objects.center.tolist()
            assert batch.label[row, : len(objects)].tolist() == objects.label.tolist()
            assert not batch.box_mask[row, len(objects) :].any()
            cropped += len(objects) - batch.box_mask[row].sum()
    assert cropped


def test_turn_maps_the_resting_boxes(data):
    for batch in batches(data, augmentation=Augmentation(mirror=True, quarter_turns=True)):
        torch.testing.assert_close(batch.rest_center @ batch.turn.mT, batch.center)
        torch.testing.assert_close(batch.rest_size @ batch.turn.mT.abs(), batch.size)


@pytest.mark.parametrize("choice", [0, 3, "per_object", "all"])
def test_captions_describe_their_present_boxes(data, choice):
    references = data.references("train")
    for batch in batches(data, captions=choice):
        captions = zip(
            batch.caption_keys, batch.caption_scene, batch.caption_box, batch.caption_words, strict=True
        )
        for key, row, slot, words in captions:
            assert (
                key == (batch.scene_ids[row], data.objects(key[0]).object_id[slot])
                and batch.box_mask[row, slot]
            )
            assert tuple(data.vocabulary.tokens(words.tolist())) in references[key]
        for row, name in enumerate(batch.scene_ids):
            ids = [
                object_id
                for object_id, kept in zip(data.objects(name).object_id, batch.box_mask[row], strict=False)
                if kept
            ]
            counts = [
                len(references[name, object_id]) for object_id in ids if (name, object_id) in references
            ]
            expected = {0: 0, 3: min(3, sum(counts)), "per_object": len(counts), "all": sum(counts)}
            assert (batch.caption_scene == row).sum() == expected[choice]


def test_assigned_vocabulary_is_used_and_survives_opening_again(data):
    batches(data)
    data.encode_with(Vocabulary([*SPECIALS, "the"]))
    data.open(INPUTS, ["val", "train"], undescribed=True, seed=0)
    assert set(batches(data)[0].caption_words.unique().tolist()) == {0, UNK, 4}


def test_draws_depend_on_seed_scene_and_epoch_alone(rooms, cache, data):
    state = torch.get_rng_state(), np.random.get_state()[1]
    first = points_by_scene(batches(data))
    assert state[0].equal(torch.get_rng_state()) and (state[1] == np.random.get_state()[1]).all()
    assert points_by_scene(batches(data, batch_size=3, captions=0)) == first
    reseeded = opened(rooms, cache, seed=1)
    for other in map(points_by_scene, [batches(data, number=4), batches(reseeded)]):
        assert list(other) != list(first) and all(other[name] != first[name] for name in first)
    assert_same_batches(reseeded.val_dataloader(), data.val_dataloader())


def test_skip_resumes_an_epoch(data):
    whole = batches(data)
    assert [len(batch.scene_ids) for batch in whole] == [4, 4, 2]
    assert_same_batches(batches(data, skip=2), whole[2:])
    assert len(data.train_dataloader()) == data.steps(data.epoch) == 3


@pytest.mark.parametrize("processes", [2, 3, 16])
def test_ranks_share_the_scenes_in_equal_batch_counts(rooms, cache, processes):
    data, train, val = opened(rooms, cache, eval_batch_size=2, eval_seeds=2), [], []
    strategy = SimpleNamespace(root_device=torch.device("cpu"))
    for rank in range(processes):
        data.trainer = SimpleNamespace(
            global_rank=rank,
            world_size=processes,
            strategy=strategy,
            num_devices=processes,
            overfit_batches=0,
        )
        train.append(batches(data))
        val.append(list(data.val_dataloader()))
        assert (len(train[-1]), len(val[-1])) == (data.steps(EPOCH), len(data.val_dataloader()))
    seen = [name for share in train for batch in share for name in batch.scene_ids]
    assert sorted(set(seen)) == data.scene_ids("train", True) and len(seen) < 10 + processes
    pairs = {
        pair for share in val for batch in share for pair in zip(batch.scene_ids, batch.draws, strict=True)
    }
    assert pairs == set(product(data.scene_ids("val", True), range(2)))


def test_groups_are_computed_ahead(rooms, cache):
    grouping = Grouping(32, 0.5, 8)
    [batch] = opened(rooms, cache, inputs=replace(INPUTS, grouping=grouping)).val_dataloader()
    assert all(map(torch.equal, batch.groups, ops.group(batch.points[..., :3], grouping)))


@pytest.mark.filterwarnings("ignore")
def test_trainer_keeps_its_workers_through_changing_epochs(rooms, cache, data):
    epochs = [replace(EPOCH, captions=0), replace(EPOCH, number=4, batch_size=3), replace(EPOCH, number=5)]
    parallel, seen, workers = opened(rooms, cache, workers=1), [], set()

    class Recorder(LightningModule):
        def configure_optimizers(self):
            return None

        def training_step(self, batch):
            seen.append(batch)
            workers.add(parallel.train_dataloader().workers._iterator._workers[0].pid)

        def on_train_epoch_end(self):
            parallel.epoch = epochs[(self.current_epoch + 1) % 3]

        def predict_step(self, batch):
            return batch.scene_ids

    parallel.epoch = epochs[0]
    trainer = Trainer(accelerator="cpu", max_epochs=3, reload_dataloaders_every_n_epochs=1, barebones=True)
    trainer.fit(Recorder(), parallel)
    assert_same_batches(seen, [batch for epoch in epochs for batch in batches(data, **vars(epoch))])
    assert len(workers) == 1
    predicted = trainer.predict(Recorder(), opened(rooms, cache, splits=["predict"]))
    assert predicted == [data.scene_ids("val", True)]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_no_file_stays_open(data):
    batches(data)
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().is_relative_to(data.cache)]


def test_unusual_scenes(tmp_path):
    rng = np.random.default_rng(0)
    scenes = {"crowded": (2000, 200), "empty": (2000, 0), "flat": (2000, 1), "sparse": (5, 1)}
    for name, (points, objects) in scenes.items():
        vertices = rng.uniform(0, 9, (points, 9)) * [1, 1, name != "flat", 1, 1, 1, 0, 0, 0]
        ids = np.arange(points) % (objects + 1)  # the last is a wall
        parts = [vertices[ids == index, :3] for index in range(objects)]
        boxes = [[*(p.min(0) + p.max(0)) / 2, *np.ptp(p, axis=0), 5, index] for index, p in enumerate(parts)]
        arrays = {"vert": vertices, "aligned_vert": vertices, "ins_label": ids + 1, "aligned_bbox": boxes}
        for ending, array in arrays.items():
            np.save(tmp_path / f"{name}_{ending}.npy", array)
    (tmp_path / "scannetv2_train.txt").write_text("\n".join(scenes))
    data = ScanDataModule(tmp_path, None, tmp_path / "cache")
    data.open(INPUTS, ["train"], undescribed=True, described=False, seed=0)
    for batch in batches(data, batch_size=1, captions=0):
        [name], objects = batch.scene_ids, scenes[batch.scene_ids[0]][1]
        assert batch.points.shape == (1, 512, 10) and batch.points.isfinite().all()
        assert batch.size.shape == (1, max(objects, 1), 3) and batch.box_mask.any() == (objects > 0)
        assert (batch.point_box.max() > 128) == (name == "crowded")
        assert (batch.size[0, 0, 2] == 0) == (name in ("flat", "empty"))
