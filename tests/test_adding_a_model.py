import re
import sys
from pathlib import Path

import pytest
from tests.tiny import data_args, results, run

import densecap3d
from densecap3d.training import CaptioningModule

PAGE = Path(__file__).parents[1] / "docs" / "adding-a-model.md"


def test_the_toy_model_of_the_docs_trains_and_describes(rooms, tmp_path, monkeypatch):
    blocks = dict(re.findall(r"```(python|yaml)\n(.*?)```", PAGE.read_text(), re.DOTALL))
    (tmp_path / "toy.py").write_text(blocks["python"])
    (tmp_path / "toy.yaml").write_text(blocks["yaml"])
    monkeypatch.syspath_prepend(tmp_path)
    args = ["--config", tmp_path / "toy.yaml", *data_args(rooms, tmp_path)]

    trained = run(["fit", *args], tmp_path)
    assert list(results(trained)["phases"]) == ["detect", "mle", "scst"]
    checkpoint = trained / "checkpoints/best-scst.ckpt"
    objects = densecap3d.load(checkpoint).describe(min((rooms / "scannet/scans").iterdir()))
    assert objects
    assert all(isinstance(found.caption, str) for found in objects)

    del CaptioningModule.models["ToyModule"], sys.modules["toy"]
    with pytest.raises(densecap3d.InputError, match="import the module that defines it"):
        densecap3d.load(checkpoint)
    validated = run(["validate", *args, "--ckpt_path", checkpoint], tmp_path)
    assert results(validated)["map@0.25"] == results(trained)["map@0.25"]
