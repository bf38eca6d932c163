import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

INTERPRETED = """
import torch
from densecap3d.ops.backends import backend_name
from tests.ops.clouds import *

assert backend_name(torch.device("cpu")) == "triton"
for kind in KINDS:
    for n, count in [(1, 2), (9, 12), (4200, 8)]:
        check_sampling(cloud(kind, n), count)
    for n, radius, count in [(1, 1, 1), (2100, 0.25, 16), (1100, 1.2, 8)]:
        check_balls(cloud(kind, n), 3, radius, count)
    check_suppression(crowded_boxes(12), cloud(kind, 150))
check_balls(cloud("room", 1500), 1, 3, 2100)
check_suppression(crowded_boxes(40), cloud("room", 2100))
for k, p, levels in [(1, 1, 5), (9, 40, 10**6), (12, 12, 10**6), (12, 5, 10**6), (8, 9, 3)]:
    check_assignment(k, p, levels)
"""


def test_the_interpreted_kernels_follow_the_rules(pytestconfig):
    pytest.importorskip("triton", minversion="3.7")  # older interpreters fail with numpy 2.4
    env = os.environ | {"TRITON_INTERPRET": "1", "DENSECAP3D_BACKEND": "triton"}
    command = [sys.executable, "-W", "ignore::RuntimeWarning", "-c", INTERPRETED]
    result = subprocess.run(command, env=env, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("capability", "n"), [(80, 4000), (90, 4000), (90, 1)])
def test_launches_compile_without_fused_multiply_add(monkeypatch, capability, n):
    from triton.backends.compiler import GPUTarget

    from densecap3d.ops import triton_backend

    compiled = []

    def compile_only(kernel, grid):
        return lambda *args, **options: compiled.append(kernel.run(*args, grid=grid, warmup=True, **options))

    gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
    xyz, count = torch.zeros(2, n, 3), min(n, 64)  # Triton specialises a kernel on every integer equal to 1
    triton_backend.farthest_point_sample(xyz, count)
    triton_backend.ball_query(xyz, xyz[:, :count], 0.04, count)
    alive = triton_backend.holds_points(xyz, xyz[:, :256], xyz[:, :256], 5)
    triton_backend.survivors(alive, alive[:, None] & alive[..., None])
    triton_backend.linear_assignment(torch.zeros(2, count, min(n, 256)))
    assert len(compiled) == 5
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert "fma." not in kernel.asm["ptx"]
