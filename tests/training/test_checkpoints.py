import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tests.tiny import data_args, fit_args, refused, results, run, tiny_module, weights

import densecap3d
from densecap3d.checkpoints.format import KEY, Checkpoint
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.formats.atomic import atomic_path
from densecap3d.text.vocabulary import Vocabulary
from densecap3d.training.saving import AtomicCheckpointIO
from densecap3d.training.weights import in_memory

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def content():
    module = tiny_module("bica").build(Vocabulary.from_captions([["a", "chair"]]))
    module.can_caption = True
    return in_memory(module).content


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def edit(*keys, value):
    def change(content, folder):
        for key in keys[:-1]:
            content = content[key]
        content[keys[-1]] = value(folder) if callable(value) else value

    return change


def class_path(folder):
    return {"class_path": "os.mkdir", "init_args": {"path": str(folder / "ran")}}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (edit("extra", value=lambda folder: MakesFolder(folder / "ran")), "code we do not run"),
        (edit(KEY, "architecture", value=class_path), "os.mkdir is no Architecture"),
        (edit(KEY, "settings", "backbone", value=class_path), "os.mkdir is no Backbone"),
        (edit(KEY, "settings", "backbone", value="os.mkdir"), "does not take"),
        (edit(KEY, "format_version", value=4), "checkpoint format 4"),
        (edit(KEY, "cut", value="high"), "its cut is 'high'"),
        (edit(KEY, value=None), "checkpoint|another network"),
        (edit(KEY, "settings", value=[]), "damaged"),
        (edit(KEY, "architecture", "init_args", "depth", value=3), "depth"),
        (edit(KEY, "classes", value=["cat"]), "class_head.output.weight is"),
        (edit(KEY, "vocabulary", value=["pad_", "unk", "sos", "eos"]), "decoder.embedding.weight is"),
        (edit("state_dict", "network.decoder.norm.bias", value=torch.full([16], torch.nan)), "not finite"),
        (edit("state_dict", "network.spare", value=torch.ones(1)), "spare has no place"),
        (edit("state_dict", "network.decoder.norm.bias", value="text"), "damaged"),
    ],
)
def test_a_bad_checkpoint_is_named_and_runs_no_code(content, rooms, tmp_path, capsys, change, expected):
    change(content, tmp_path)
    torch.save(content, path := tmp_path / "bad.ckpt")
    with pytest.raises(densecap3d.InputError, match=expected):
        densecap3d.load(path)
    assert str(path) in refused(["validate", "--ckpt_path", path, *data_args(rooms, tmp_path)], capsys)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_cut_checkpoint_is_named(content, tmp_path, capsys, share):
    torch.save(content, path := tmp_path / "cut.ckpt")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert f"{path}: " in refused(["validate", "--ckpt_path", path], capsys)


@pytest.mark.parametrize("damage", ["os.mkdir", class_path, lambda folder: json.dumps(class_path(folder))])
@pytest.mark.parametrize("place", [("data", "source"), ("schedule", "optimizer"), ("schedule", "mle")])
def test_a_runs_saved_settings_cannot_name_code(content, tmp_path, capsys, place, damage):
    content[KEY]["run"] = {place[0]: {}}
    edit(KEY, "run", *place, value=damage)(content, tmp_path)
    torch.save(content, path := tmp_path / "bad.ckpt")
    assert str(path) in refused(["validate", "--ckpt_path", path], capsys)
    assert not (tmp_path / "ran").exists()


def test_a_flipped_bit_is_refused_or_changes_nothing(content, tmp_path):
    torch.save(content, path := tmp_path / "flipped.ckpt")
    whole, rng, caught = path.read_bytes(), np.random.default_rng(0), 0
    for place in (*rng.integers(len(whole), size=30), *(len(whole) - 1 - rng.integers(4000, size=30))):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :])
        try:
            torch.testing.assert_close(Checkpoint.read(path).weights(), content["state_dict"], rtol=0, atol=0)
        except densecap3d.InputError as error:
            caught += str(path) in str(error)
    assert caught > 20


def test_a_full_disk_is_named_for_any_file(tmp_path):
    with (
        pytest.raises(OSError, match=r"No space left.*results\.json"),
        atomic_path(tmp_path / "results.json"),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_leaves_the_last_checkpoint_whole(content, tmp_path, monkeypatch):
    AtomicCheckpointIO().save_checkpoint(content, path := tmp_path / "last.ckpt")
    before, write = path.read_bytes(), Path.write_bytes

    def fill_up(self, data):
        write(self, data[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(densecap3d.InputError, match=r"last\.ckpt: No space left"):
        AtomicCheckpointIO().save_checkpoint(content | {"epoch": 2}, path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("model", "version"), [("bica", 1), ("spacap3d", 1), ("bica-fast", 2)])
def test_a_stored_checkpoint_describes_and_resumes(model, version, rooms, tmp_path, monkeypatch):
    """Later releases must open these files, which stopped within the MLE phase. Never write them again.

    They were trained on generated rooms only, by the release that wrote their format.
    """
    path = SAMPLES / f"{model}-v{version}.ckpt"
    expected = json.loads((SAMPLES / f"outputs-v{version}.json").read_text())[model]
    if version > 1:  # another machine may round the generated rooms differently
        fingerprint = Checkpoint.read(path).content["callbacks"]["Record"]["fingerprint"]
        monkeypatch.setattr(ScanDataModule, "fingerprint", fingerprint)
    loaded = densecap3d.load(path)
    with loaded.running():
        found, (scene,) = loaded.module.propose(torch.from_numpy(np.load(SAMPLES / "points.npy")))
        assert loaded.module.caption(found, [range(4)]) == [expected["captions"]]
    np.testing.assert_allclose(scene.center[:4], expected["center"], atol=1e-4)
    resumed = results(run(["fit", "--ckpt_path", path, *data_args(rooms, tmp_path)], tmp_path))
    assert list(resumed["phases"]) == ["detect", "mle", "scst"]
    assert resumed["provenance"]["start"] == ("unknown" if version == 1 else None)


def test_a_stopped_run_of_format_1_goes_on_in_its_folder_with_its_trainers_recipe(rooms, tmp_path):
    (folder := tmp_path / "runs/run-007/checkpoints").mkdir(parents=True)
    info = Checkpoint.read(shutil.copy(SAMPLES / "bica-v1.ckpt", folder / "last.ckpt")).info
    config = info.run | {"model": {"init_args": info.settings}, "trainer": {"accumulate_grad_batches": 2}}
    (folder.parent / "config.yaml").write_text(json.dumps(config))
    resumed = run(["fit", "--ckpt_path", folder / "last.ckpt", *data_args(rooms, tmp_path)], tmp_path)
    assert (resumed.name, results(resumed)["finished"]) == ("run-007", True)
    assert results(resumed)["config"]["trainer"]["accumulate_grad_batches"] == 2


def test_a_config_of_format_1_means_what_it_meant(rooms, tmp_path):
    recipe = "--schedule.detect.lr=1e-2", "--schedule.detect.warmup_epochs=0", "--schedule.validate_every=1"
    recipe += (
        "--model.network.detector.fit_points=0",
        "--model.network.local_boxes=0",
        "--model.decoding=beam",
        "--schedule.norm_batches=0",
    )
    today = run(
        [*fit_args("bica-fast", rooms, tmp_path, (2, 2, 1), "bica-fast"), *recipe, "--trainer.max_steps=14"],
        tmp_path,
    )
    stored = run(["fit", "--config", SAMPLES / "config-v1.yaml", *data_args(rooms, tmp_path)], tmp_path)
    torch.testing.assert_close(weights(stored), weights(today), rtol=0, atol=0)
