"""A config means one recipe, on any machine and with any ordinary slip in its YAML."""

import os

import pytest
import torch
from tests.tiny import refused

from densecap3d import InputError
from densecap3d.cli.trainer import parse
from densecap3d.data import loading
from densecap3d.ops import devices
from densecap3d.training.options import resolve
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule


@pytest.fixture
def config(tmp_path):
    def write(text):
        (path := tmp_path / "mine.yaml").write_text(f"base: bica.yaml\n{text}")
        return f"--config={path}"

    return write


def test_a_key_with_nothing_under_it_changes_nothing(config):
    blank = "schedule:\n  scst:\n    # epochs: 1\n  mle: {}\ndata:\nwandb:\nevaluation:\ntrainer:\n"
    blank += "model:\n  init_args:\n    network:\n"
    assert (
        parse("fit", [config(blank)]).trainer.record.config
        == parse("fit", [config("")]).trainer.record.config
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("schedule:\n  clip: 1\ndata: {}\nschedule:\n  validate_every: 5", "line 5: schedule stands twice"),
        ("schedule:\n  mle: {lr: 1, lr: 2}", "schedule.mle.lr stands twice"),
        ("schedule:\n  mle: {lr: 1}\nschedule.mle.lr: 2", "schedule.mle.lr stands twice"),
        ("schedule:\n  clip:", "schedule.clip has no value"),
        ("model:\n  points:", "model.points has no value"),
        ("data: " + "[" * 3000 + "]" * 3000, "nested too deeply"),
        ("data: &a [*a]", "nested too deeply"),
        (
            "a: &a [1, 1, 1, 1, 1]\n"
            + "".join(f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "more than",
        ),
    ],
)
def test_a_slip_is_named_with_its_file(config, capsys, text, expected):
    message = refused(["fit", config(text)], capsys)
    assert "mine.yaml" in message
    assert expected in message


def test_null_and_numbers_without_a_point_are_values(config):
    schedule = parse("fit", [config("schedule:\n  clip: null\n  mle: {lr: 3e-4}")]).trainer.schedule
    assert (schedule.clip, schedule.mle.lr) == (None, 3e-4)


def test_scst_freezes_the_detector_in_python_as_in_the_configs():
    assert (
        Schedule(scst=Phase(1)).scst.frozen
        == parse("fit", ["--config=bica"]).trainer.schedule.scst.frozen
        != ()
    )
    assert Schedule(scst=Phase(1, frozen=())).scst.frozen == ()


def test_one_of_eight_gpus_is_used_unless_more_are_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert [resolve({"devices": asked})["devices"] for asked in (None, "auto", 4, -1)] == [1, 1, 4, -1]
    assert (resolve({})["accelerator"], resolve({})["precision"]) == ("cuda", "bf16-mixed")


@pytest.mark.parametrize(("cuda", "remedy"), [(None, "built without CUDA"), ("13.0", "driver")])
def test_a_gpu_that_torch_cannot_use_stops_the_run_unless_the_cpu_is_asked_for(
    tmp_path, monkeypatch, cuda, remedy
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(devices, "NVIDIA_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert resolve({})["accelerator"] == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(InputError, match=remedy):
        resolve({})
    assert resolve({"accelerator": "cpu"})["precision"] == "32-true"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve({})["accelerator"] == "cpu"


@pytest.mark.parametrize(
    ("broken", "error", "remedy"),
    [
        ("torch.ones", RuntimeError("CUDA error: no kernel image is available"), "cu126"),
        ("densecap3d.ops.devices.farthest_point_sample", OSError("gcc failed"), r"Python\.h"),
    ],
)
def test_a_kernel_that_does_not_run_gets_its_remedy(monkeypatch, broken, error, remedy):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(broken, fail)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    with pytest.raises(InputError, match=remedy):
        devices.check_kernels(torch.device("cpu"))


def test_the_cores_that_slurm_binds_to_a_task_are_not_divided_again(monkeypatch):
    monkeypatch.setattr(loading, "cores", lambda: 8)
    monkeypatch.setattr(os, "environ", {})
    assert loading.default_workers(torch.device("cuda"), 4) == 1
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "8", "SLURM_CPUS_PER_TASK": "8"})
    assert loading.default_workers(torch.device("cuda"), 4) == 7
