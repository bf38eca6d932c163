"""A training step as CUDA graphs: the host launches its thousands of kernels once, and then replays them."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from densecap3d.structures.batch import Batch, Groups

Step = Callable[[Batch], tuple[Tensor, dict[str, Tensor]]]
"""A batch to its loss, and the terms to log."""


class GraphedStep:
    """Runs a step eagerly once. From then on it captures graphs for each shape of batch, and replays them.

    The step's Python runs only in a capture, so it must do the same for every batch of a shape, and never
    wait for the GPU. The gradients that it gives are valid until the next call.

    Args:
        step: What to run.
        parameters: Those that train.
        before_replay: Does the host's part of a step that is replayed.
    """

    def __init__(
        self, step: Step, parameters: list[nn.Parameter], before_replay: Callable[[Batch], None]
    ) -> None:
        self.step = step
        self.parameters = parameters
        self.before_replay = before_replay
        self.pool = torch.cuda.graph_pool_handle()  # one step runs at a time, so all share their memory
        self.most_scenes = 0
        self.captures: dict[Hashable, _Capture] = {}

    def __call__(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if len(batch.scene_ids) > self.most_scenes:
            # Libraries and compilers set themselves up in the first full batch, which a capture forbids.
            self.most_scenes = len(batch.scene_ids)
            return self.step(batch)
        tensors = _tensors(batch)
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self.captures:
            try:
                self.captures[shapes] = _Capture(self.step, batch, self.parameters, self.pool)
            except RuntimeError as error:
                error.add_note(
                    "This step ran eagerly, but could not be captured as a CUDA graph. If a part of it reads "
                    "a tensor's value or sends one to the GPU, set --compile.cuda_graphs false."
                )
                raise
        capture = self.captures[shapes]
        for slot, tensor in zip(capture.inputs, tensors, strict=True):
            slot.copy_(tensor)
        self.before_replay(batch)
        loss = _Replay.apply(capture, *capture.reached)
        return loss, {name: term.clone() for name, term in capture.terms.items()}


class _Capture:
    """The forward and the backward graph of one shape of batch, and the tensors that they read and write."""

    def __init__(self, step: Step, batch: Batch, parameters: list[nn.Parameter], pool: Any) -> None:
        batch = _cloned(batch)
        self.inputs = _tensors(batch)
        self.loss_gradient = batch.points.new_ones(())
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Only this thread's calls are checked, as the loader's thread pins memory meanwhile.
        options = {"pool": pool, "capture_error_mode": "thread_local"}

        with torch.cuda.graph(self.forward, **options):
            loss, terms = step(batch)
        with torch.cuda.graph(self.backward, **options), torch.autocast("cuda", enabled=False):
            gradients = torch.autograd.grad(loss, parameters, self.loss_gradient, allow_unused=True)

        self.loss = loss.detach()
        self.terms = {name: term.detach() for name, term in terms.items()}
        pairs = zip(parameters, gradients, strict=True)
        self.reached = {parameter: gradient for parameter, gradient in pairs if gradient is not None}


class _Replay(torch.autograd.Function):
    """The whole step as one node of autograd, from the parameters that it reaches to the loss."""

    @staticmethod
    def forward(ctx: Any, capture: _Capture, *parameters: Tensor) -> Tensor:
        ctx.capture = capture
        capture.forward.replay()
        return capture.loss.clone()

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        capture = ctx.capture
        capture.loss_gradient.copy_(loss_gradient)
        capture.backward.replay()
        # Autograd takes a tensor that nobody else holds as the parameter's gradient, without a copy.
        return None, *(gradient.detach() for gradient in capture.reached.values())


def _tensors(batch: Batch) -> list[Tensor]:
    fields = [value for value in vars(batch).values() if isinstance(value, Tensor)]
    return [*fields, *(batch.groups or ())]


def _cloned(batch: Batch) -> Batch:
    fields: dict[str, Any] = {
        name: value.clone() for name, value in vars(batch).items() if isinstance(value, Tensor)
    }
    if batch.groups:
        fields["groups"] = Groups(*(index.clone() for index in batch.groups))
    return replace(batch, **fields)
