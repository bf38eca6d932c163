import json
import os
import runpy
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from tests.viz.samples import room_path, untrained_module

from densecap3d.training.weights import in_memory

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
FIGURE = "application/vnd.plotly.v1+json"


@pytest.fixture(autouse=True)
def demo(tmp_path, monkeypatch):
    monkeypatch.setenv("DENSECAP3D_DEMO", str(tmp_path / "demo"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    for name in ("DENSECAP3D_CHECKPOINT", "DENSECAP3D_SCAN"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "demo"


def save(variant, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(in_memory(untrained_module(variant)).content, path)
    return path


def execute(name):
    """Run a notebook, which is stored without outputs, and return everything that it shows."""
    book = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in book.cells)
    client = NotebookClient(book, timeout=120, resources={"metadata": {"path": NOTEBOOKS}})
    client.widget_registry = {}  # its imitation of Output widgets, which progress bars use, can stall a cell
    client.execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", ())]
    assert any(output.get("data", {}).get("text/html", "").startswith("<iframe") for output in outputs)
    return outputs


def test_the_quick_start_trains_a_model_on_a_fresh_install(demo, monkeypatch):
    monkeypatch.setenv("DENSECAP3D_ROOMS", "3")
    outputs = execute("quickstart")
    assert "best-mle.ckpt" in json.dumps([output.get("text") for output in outputs])
    assert (demo / "notebooks/quickstart.html").exists()


@pytest.mark.parametrize("model", ["bica", "spacap3d"])
def test_an_attention_notebook_draws_all_its_figures(model, rooms, tmp_path, monkeypatch):
    monkeypatch.setenv("DENSECAP3D_CHECKPOINT", str(save(model, tmp_path / "model.ckpt")))
    monkeypatch.setenv("DENSECAP3D_SCAN", str(room_path(rooms)))
    assert sum(FIGURE in output.get("data", {}) for output in execute(f"{model}_attention")) == 5


def test_the_demos_newest_captioner_of_the_right_model_is_used(demo):
    runs = [("bica", "mle"), ("bica", "scst"), ("spacap3d", "mle"), ("detector", "detect")]
    paths = []
    for number, (variant, phase) in enumerate(runs):
        paths.append(save(variant, demo / f"runs/run-{number}/checkpoints/best-{phase}.ckpt"))
        os.utime(paths[-1], (number, number))
    checkpoint = runpy.run_path(NOTEBOOKS / "examples.py")["checkpoint"]
    assert [checkpoint("bica"), checkpoint("spacap3d")] == paths[1:3]
