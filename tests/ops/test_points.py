import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree
from tests.ops.clouds import KINDS, check_balls, check_sampling, cloud

from densecap3d import ops
from densecap3d.ops import numba_kernels
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Grouping


def on_a_line(*xs):
    return torch.tensor([[[x, 0.0, 0.0] for x in xs]])


def test_sampling_starts_at_row_0_breaks_ties_low_and_then_repeats_row_0(backend):
    assert ops.farthest_point_sample(on_a_line(0, 1, -4, 4, 4), 6).tolist() == [[0, 2, 3, 1, 0, 0]]


def test_sampling_passes_over_points_that_are_not_finite(backend):
    xyz = on_a_line(torch.nan, 1, torch.inf, 2, 5)
    assert ops.farthest_point_sample(xyz, 5).tolist() == [[0, 1, 4, 3, 0]]


def test_a_ball_is_open_keeps_its_first_rows_and_pads_with_the_first(backend):
    balls = ops.ball_query(on_a_line(1, 0.9, 5, 0.5, -0.5, 0), on_a_line(0, 5, 9), 1.0, 3)
    assert balls.tolist() == [[[1, 3, 4], [2, 2, 2], [0, 0, 0]]]


@pytest.mark.parametrize("kind", KINDS)
def test_sampling_follows_the_rule(backend, kind):
    for n, count in [(1, 1), (1, 3), (40, 50), (129, 128), (5000, 100)]:
        check_sampling(cloud(kind, n, seed=n), count)


@pytest.mark.parametrize("kind", KINDS)
def test_balls_follow_the_rule(backend, kind):
    for n, radius, count in [
        (1, 1, 1),
        (9, 2, 16),
        (2000, 0.25, 32),
        (2000, 1.2, 8),
        (99, 0, 2),
        (99, np.inf, 4),
    ]:
        check_balls(cloud(kind, n, seed=n), 80, radius, count)


def test_neighbouring_cells_never_share_a_slot():
    assert len(set(numba_kernels.AROUND % numba_kernels.MIN_SLOTS)) == 27


def test_a_real_scan_gives_the_published_picks_and_scipys_balls(backend, real_data):
    xyz = np.load(real_data / "golden/input.npz")["points"][:, :3]
    centers, neighbors = ops.group(torch.from_numpy(xyz)[None], Grouping(2048, 0.2, 64))
    np.testing.assert_array_equal(centers[0], np.load(real_data / "golden/votenet_xyz.npz")["token_index"])
    balls = cKDTree(xyz).query_ball_point(xyz[centers[0]], 0.2, return_sorted=True)
    assert neighbors[0].tolist() == [(ball + ball[:1] * 64)[:64] for ball in balls]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_geometry_is_float32_whatever_the_dtype_strides_or_autocast(backend, dtype):
    xyz, grouping = cloud("room", 600).to(dtype), Grouping(50, 0.4, 8)
    strided = torch.cat([xyz, xyz], -1).requires_grad_()[..., :3]
    with torch.autocast("cpu"):
        found = ops.group(strided, grouping)
    torch.testing.assert_close(found, ops.group(xyz.float(), grouping))


def test_grouping_works_inside_a_compiled_function():
    xyz, grouping = cloud("room", 300), Grouping(20, 0.4, 8)
    compiled = torch.compile(lambda points: ops.group(points * 2, grouping), backend="eager")
    torch.testing.assert_close(compiled(xyz), ops.group(xyz * 2, grouping))


def test_threads_and_forked_workers_agree(monkeypatch):
    xyz, grouping = cloud("holes", 3000), Grouping(100, 0.3, 16)
    expected = ops.group(xyz, grouping)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    torch.testing.assert_close(ops.group(xyz, grouping), expected)
    loader = torch.utils.data.DataLoader(
        [xyz],
        collate_fn=lambda items: ops.group(items[0], grouping),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(list(loader), [expected])


def test_kernels_run_where_no_cache_can_be_written():
    script = f"""
import runpy, tempfile, numpy as np
def refuse(*args, **kwargs):
    raise PermissionError
tempfile.TemporaryFile = refuse  # how numba probes a folder
survivors = runpy.run_path({numba_kernels.__file__!r})["survivors"]
alive = np.ones(2, bool)
survivors(alive, np.array([[False, True], [False, False]]))
print(survivors.stats.cache_path, alive.tolist())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "None [True, False]\n"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda xyz: ops.farthest_point_sample(xyz[0], 4), r"not \(9, 3\)"),
        (lambda xyz: ops.farthest_point_sample(xyz[..., :2], 4), r"not \(2, 9, 2\)"),
        (lambda xyz: ops.farthest_point_sample(xyz[:, :0], 4), "N >= 1"),
        (lambda xyz: ops.farthest_point_sample(xyz, 0), "at least 1"),
        (lambda xyz: ops.ball_query(xyz, xyz[:1], 1, 4), "2 scenes but centres for 1"),
        (lambda xyz: ops.ball_query(xyz, xyz, -1, 4), "radius >= 0"),
        (lambda xyz: ops.ball_query(xyz, xyz, np.nan, 4), "radius >= 0"),
        (lambda xyz: ops.ball_query(xyz, xyz, 1, 0), "count >= 1"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call(cloud("room", 9))
