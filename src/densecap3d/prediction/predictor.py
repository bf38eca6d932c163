"""A network with all that it takes to turn points into captioned boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from densecap3d import ops
from densecap3d.models.network import Found, Network
from densecap3d.prediction.decoding import DecodingName, Method
from densecap3d.structures.batch import Boxes, Groups
from densecap3d.structures.detections import Proposals
from densecap3d.structures.inputs import Inputs

OBJECTS_AT_ONCE = 512
"""How many objects are captioned together, which bounds the memory of the search."""


class Located(NamedTuple):
    """What `Predictor.caption` needs of a forward pass."""

    found: Found
    proposal: Tensor | None  # for given boxes, the (B, K) proposal that stands for each


@dataclass(frozen=True)
class Predictor:
    """Detects, suppresses and captions. The caller chooses the network's mode and precision."""

    network: Network[Any]
    inputs: Inputs
    classes: tuple[str, ...]
    can_caption: bool
    method: Method  # the model's own
    generated: bool = False  # whether it has seen only generated rooms

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(self.network.parameters()).device

    def propose(
        self, points: Tensor, groups: Groups | None = None, given: list[Proposals] | None = None
    ) -> tuple[Located, list[Proposals]]:
        """The `given` boxes of (B, N, channels) points, or else the network's own, without captions."""
        with self.network.forward_pass(points.device):
            if given is not None:
                return Located(*self.network.locate(points, groups, as_boxes(given, points.device))), given
            found = self.network(points, groups)
        boxes = found.detections
        fields = boxes.center, boxes.size, boxes.objectness, boxes.class_prob, boxes.query_xyz
        columns = [values.cpu() for values in (*fields, *ops.suppress(boxes, points[..., :3]))]
        return Located(found, None), [Proposals(*scene) for scene in zip(*columns, strict=True)]

    def caption(
        self,
        located: Located,
        chosen: Sequence[Sequence[int]],
        beams: int | None = None,
        decoding: DecodingName | None = None,
    ) -> list[list[str]]:
        """Captions for the chosen boxes of each scene. Without `beams` and `decoding`, in the model's way."""
        method, sentences = self.method.asked(beams, decoding), list[str]()
        pairs = [(scene, row) for scene, rows in enumerate(chosen) for row in rows]
        for start in range(0, len(pairs), OBJECTS_AT_ONCE):
            scene, row = torch.tensor(pairs[start : start + OBJECTS_AT_ONCE], device=self.device).T
            proposal = row if located.proposal is None else located.proposal[scene, row]
            with self.network.forward_pass(self.device):
                prompt = self.network.prompt(located.found, scene, proposal)
                tokens = method.write(self.network.decoder, prompt)
            sentences += map(self.network.decoder.tokenizer.decode, tokens.tolist())
        written = iter(sentences)
        return [list(islice(written, len(rows))) for rows in chosen]

    def describe_points(
        self,
        points: Tensor,
        beams: int | None = None,
        groups: Groups | None = None,
        given: list[Proposals] | None = None,
        decoding: DecodingName | None = None,
    ) -> list[Proposals]:
        """Each scene's proposals, with captions for the kept ones if the model can caption."""
        return self.with_captions(*self.propose(points, groups, given), beams, decoding)

    def with_captions(
        self, located: Located, scenes: list[Proposals], beams: int | None, decoding: DecodingName | None
    ) -> list[Proposals]:
        """The proposals with a caption for each kept one, if the model can caption."""
        if not self.can_caption:
            return scenes
        chosen = [scene.kept.nonzero()[:, 0].tolist() for scene in scenes]
        captions = self.caption(located, chosen, beams, decoding)
        return [replace(scene, captions=texts) for scene, texts in zip(scenes, captions, strict=True)]


def as_boxes(scenes: Sequence[Proposals], device: torch.device) -> Boxes:
    """The scenes' kept proposals in a batch. There is one spare slot, so that no shape is empty."""
    slots = 1 + max(len(scene.kept) for scene in scenes)

    def stack(rows: Sequence[Tensor | None]) -> Any:
        like = next((values for values in rows if values is not None), None)
        if like is None:
            return None
        padded = like.new_zeros(len(rows), slots, *like.shape[1:])
        for row, values in zip(padded, rows, strict=True):
            if values is not None:  # which only a scene without boxes lacks
                row[: len(values)] = values
        return padded.to(device)

    return Boxes(
        center=stack([scene.center.float() for scene in scenes]),
        size=stack([scene.size.float() for scene in scenes]),
        label=stack([scene.class_prob.argmax(1) for scene in scenes]),
        mask=stack([scene.kept for scene in scenes]),
        neighbor=stack([getattr(scene, "neighbor", None) for scene in scenes]),
        color=stack([getattr(scene, "color", None) for scene in scenes]),
        features=stack([getattr(scene, "features", None) for scene in scenes]),
    )
