"""CUDA graphs on a CPU: a capture notes each operation with its very tensors, and a replay runs no Python.

So this shows a step that reads a value, or leaves one stale. It cannot show what CUDA itself forbids.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from densecap3d.ops import assignment, numba_backend, shapes

aten = torch.ops.aten
NEEDS_THE_HOST = {aten._local_scalar_dense, aten.nonzero, aten.masked_select}


class Graph(TorchDispatchMode):
    capturing = None  # the graph that is being captured
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket not in NEEDS_THE_HOST, f"{operation} in a capture"
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **(kwargs or {}))
        return self.note(operation, args, kwargs or {})

    def note(self, function, args, kwargs):
        result = function(*args, **kwargs)
        self.calls.append((function, *tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs, result))))
        return result

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for function, args, kwargs, result in self.calls:
            for slot, value in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(slot, torch.Tensor):
                    slot.copy_(value)


def emulate_graphs(monkeypatch, present_module):
    """`present_module` gives the module that trains, whose buffers a real capture would leave alone."""

    @contextmanager
    def capture(graph, **options):
        buffers = [(value, value.clone()) for value in present_module().buffers()]
        Graph.capturing = graph
        with torch.random.fork_rng(devices=[]), graph:
            yield
        Graph.capturing = None
        for value, before in buffers:
            value.data.copy_(before)

    def as_one_kernel(function):
        def launch(*args):
            if Graph.capturing is None:
                return function(*args)
            with _disable_current_modes():
                return Graph.capturing.note(function, args, {})

        return launch

    monkeypatch.setattr(shapes, "FIXED_EVERYWHERE", True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr("densecap3d.training.compilation.backend_name", lambda device: "triton")
    for user in ("models.search", "objectives.scst"):
        monkeypatch.setattr(f"densecap3d.{user}.capturing", lambda device: Graph.capturing is not None)
    for owner, name in [
        (numba_backend, "farthest_point_sample"),
        (numba_backend, "ball_query"),
        (assignment, "_solve"),
    ]:
        monkeypatch.setattr(owner, name, as_one_kernel(getattr(owner, name)))
