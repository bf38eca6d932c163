import subprocess
import sys

import pytest
import torch
from tests.ops.clouds import (
    KINDS,
    check_assignment,
    check_balls,
    check_sampling,
    check_suppression,
    cloud,
    crowded_boxes,
)

from densecap3d import ops
from densecap3d.ops import backends
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Grouping


@pytest.mark.parametrize(
    ("device", "present", "override", "name", "runs_on"),
    [
        ("cpu", "triton pyg", "", "numba", "cpu"),
        ("mps", "triton pyg", "", "numba", "cpu"),
        ("cuda", "triton pyg", "", "triton", "cuda"),
        ("cuda", "pyg", "", "pyg", "cuda"),
        ("cuda", "", "", "numba", "cpu"),
        ("cuda", "triton pyg", "numba", "numba", "cpu"),
        ("cuda", "triton pyg", "pyg", "pyg", "cuda"),
        ("mps", "triton pyg", "pyg", "pyg", "cpu"),
        ("cpu", "triton pyg", "triton", "numba", "cpu"),
    ],
)
def test_the_back_end_follows_the_device(monkeypatch, device, present, override, name, runs_on):
    monkeypatch.setenv(backends.VARIABLE, override)
    monkeypatch.setattr(backends, "installed", lambda name: name in f"numba {present}")
    monkeypatch.setattr(backends, "import_module", str)
    assert backends.select(torch.device(device)) == (f"densecap3d.ops.{name}_backend", torch.device(runs_on))


@pytest.mark.parametrize(
    ("name", "cause"), [("cuda", "choose from numba, triton, pyg"), ("pyg", "torch_cluster")]
)
def test_an_unusable_override_is_refused(monkeypatch, name, cause):
    monkeypatch.setenv(backends.VARIABLE, name)
    monkeypatch.setattr(backends, "installed", lambda name: False)
    with pytest.raises(InputError, match=cause):
        ops.farthest_point_sample(cloud("room", 9), 2)


def test_importing_the_operations_loads_no_compiler():
    script = "import sys, densecap3d.ops; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numba", "triton", "torch_cluster", "torch._dynamo"} & set(loaded)


@pytest.mark.gpu
@pytest.mark.parametrize("name", backends.PACKAGES)
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_follows_the_rules(monkeypatch, name, kind):
    if not backends.installed(name):
        pytest.skip(f"the {name} back end is not installed")
    monkeypatch.setenv(backends.VARIABLE, name)
    for n in (1, 1000, 9001):
        xyz = cloud(kind, n)
        if name != "pyg" or kind == "room":  # torch-cluster's CUDA sampling breaks ties in its own way
            check_sampling(xyz, 64, "cuda")
        check_balls(xyz, 50, 0.25, 32, "cuda")
        check_suppression(crowded_boxes(70), xyz, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "p"), [(1, 1), (32, 16), (64, 64), (128, 256), (96, 600)])
@pytest.mark.parametrize("levels", [3, 10**6])
def test_the_gpu_finds_a_cheapest_assignment(k, p, levels):
    check_assignment(k, p, levels, "cuda")


@pytest.mark.gpu
def test_triton_equals_the_cpu_at_full_size_and_never_waits_for_the_host(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv(backends.VARIABLE, "triton")
    xyz, boxes, grouping = cloud("room", 40_000), crowded_boxes(256), Grouping(2048, 0.2, 64)
    cuda_xyz, cuda_boxes = xyz.cuda(), type(boxes)(*(value.cuda() for value in vars(boxes).values()))
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = ops.group(cuda_xyz, grouping), ops.suppress(cuda_boxes, cuda_xyz)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(
        found, (ops.group(xyz, grouping), ops.suppress(boxes, xyz)), check_device=False
    )
