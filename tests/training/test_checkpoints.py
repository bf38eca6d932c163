import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from tests.tiny import data_args, refused, results, run, tiny_module

import densecap3d
from densecap3d.text.vocabulary import Vocabulary
from densecap3d.training.checkpoints import KEY, AtomicCheckpointIO, to_plain

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def content():
    module = tiny_module("bica").build(Vocabulary.from_captions([["a", "chair"]]))
    module.can_caption = True
    return {"state_dict": module.state_dict(), KEY: to_plain(module.info())}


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
        (edit(KEY, "settings", "network", value=class_path), "names a class"),
        (edit(KEY, "run", "data", value=class_path), "names a class"),
        (edit(KEY, "model", value="os.mkdir"), "import the module"),
        (edit(KEY, "format_version", value=2), "checkpoint format 2"),
        (edit(KEY, value=None), "checkpoint|another network"),
        (edit(KEY, "settings", value=[]), "damaged"),
        (edit(KEY, "settings", "network", "depth", value=3), "depth"),
        (edit(KEY, "classes", value=["cat"]), "other classes"),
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
    assert str(path) in refused(["validate", "--ckpt_path", path], capsys)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_cut_checkpoint_is_named(content, tmp_path, capsys, share):
    torch.save(content, path := tmp_path / "cut.ckpt")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert f"{path}: " in refused(["validate", "--ckpt_path", path], capsys)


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


@pytest.mark.parametrize("model", ["bica", "spacap3d"])
def test_a_stored_checkpoint_of_format_1_describes_and_resumes(model, rooms, tmp_path):
    """Later releases must open these files, which stopped within the MLE phase. Never write them again."""
    path, expected = (
        SAMPLES / f"{model}-v1.ckpt",
        json.loads((SAMPLES / "outputs-v1.json").read_text())[model],
    )
    loaded = densecap3d.load(path)
    with loaded.running():
        found, (scene,) = loaded.module.propose(torch.from_numpy(np.load(SAMPLES / "points.npy")))
        assert loaded.module.caption(found, [range(4)]) == [expected["captions"]]
    np.testing.assert_allclose(scene.center[:4], expected["center"], atol=1e-4)
    resumed = results(run(["fit", "--ckpt_path", path, *data_args(rooms, tmp_path)], tmp_path))
    assert list(resumed["phases"]) == ["detect", "mle", "scst"]
