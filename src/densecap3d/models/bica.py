"""BiCA (Kim et al., ECCV 2024): Vote2Cap-DETR with context queries and bi-directional attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from densecap3d import ops
from densecap3d.models.attention import BlockSpec, Recordable
from densecap3d.models.box_encoders import BoxEncoder, NeighborEncoder
from densecap3d.models.captioner import Captioner, Prompt
from densecap3d.models.detr import BACKBONE_SETTINGS, DetrConfig, DetrDetector, DetrOutput, QueryDecoder
from densecap3d.models.language import gpt2_decoder
from densecap3d.models.layers import MLP, FourierEmbedding, projector
from densecap3d.models.network import Architecture, Network
from densecap3d.models.parts import Detector, DetectorOutput, Parts
from densecap3d.models.pointnet import Cloud, SetAbstraction
from densecap3d.models.surroundings import ObjectTokens, TokenDetails, nearest_tokens, repeats
from densecap3d.structures.errors import InputError, require_positive
from densecap3d.structures.inputs import Grouping

ContextKind = Literal["none", "knn", "o4c", "o4c+c4o"]
NEAREST_CONTEXTS = 16


@dataclass(frozen=True)
class BiCAConfig(Architecture):
    """The network's shape. The defaults are the paper's.

    Args:
        detector: The detector. Its width, heads and dropout serve the other parts too.
        context: What joins an object's own feature in its prefix: nothing, the mean of the nearest context
            queries, their O4C summary, or that and the C4O summary of the other objects.
        context_queries: The grouping that turns tokens into context queries.
        context_layers: Layers of the context decoder.
        caption_layers: Layers of the caption decoder.
        caption_hidden: Its feed-forward width.
        caption_length: The most tokens in a caption, `eos` included.
        local_tokens: How many tokens around the object the caption decoder attends to; 0 for none.
        local_details: Also tell it where each of those tokens lies from the object, and the input channels
            under it, colour among them. The paper has neither.
        local_objects: Also let it attend to this many of the likeliest objects, each with where it lies from
            the one described. The paper has none.
        local_boxes: Also give it what the box captioner reads of this many detected boxes: the object's own
            and the nearest, with the colours of the points in them. The paper has none.
    """

    free = (
        *Architecture.free,
        "detector.sample",
        "detector.foreground",
        "local_tokens",
        "local_objects",
        "local_boxes",
    )
    replaced: ClassVar = {
        "backbone": BACKBONE_SETTINGS,
        "detector": ("detector.queries.*", "detector.sample", "detector.sizes", "detector.foreground"),
        "captioner": ("caption_*",),
    }

    detector: DetrConfig = DetrConfig()
    context: ContextKind = "o4c+c4o"
    context_queries: Grouping = Grouping(512, 1.2, 64)
    context_layers: int = 8
    caption_layers: int = 2
    caption_hidden: int = 1024
    caption_length: int = 32
    local_tokens: int = 128
    local_details: bool = False
    local_objects: int = 0
    local_boxes: int = 0

    def __post_init__(self) -> None:
        require_positive(self, "context_layers", "caption_layers", "caption_hidden", "caption_length")
        if min(self.local_tokens, self.local_objects, self.local_boxes) < 0:
            raise InputError("local_tokens, local_objects and local_boxes cannot be negative")
        if (self.local_details or self.local_objects or self.local_boxes) and not self.local_tokens:
            raise InputError("local_details, local_objects and local_boxes need local_tokens")

    def build(self, channels: int, vocab_size: int, classes: Sequence[str], parts: Parts) -> "BiCA":
        detector = self.detector.build(channels, classes, parts)
        if not vocab_size:
            return BiCA(detector)
        context = None if self.context == "none" else ContextBranch(self, detector)
        prompter = Prompter(self, detector, channels, len(classes))
        if parts.captioner:
            return BiCA(detector, context, prompter, parts.captioner(detector.width, vocab_size))
        spec = BlockSpec(detector.width, self.detector.heads, self.caption_hidden, self.detector.dropout)
        layers, length = self.caption_layers, self.caption_length
        return BiCA(
            detector,
            context,
            prompter,
            gpt2_decoder(spec, layers, vocab_size, length, cross=self.local_tokens > 0),
        )


class ContextBranch(nn.Module):
    """Evenly spread queries with wide balls, decoded against the same tokens as the objects."""

    def __init__(self, config: BiCAConfig, detector: Detector) -> None:
        super().__init__()
        token_width, width = detector.backbone.width, detector.width
        self.gather = SetAbstraction(config.context_queries, token_width, [width] * 3)
        self.decoder = QueryDecoder(config.detector, token_width, width, config.context_layers)
        self.fourier = None if isinstance(detector, DetrDetector) else FourierEmbedding(width)

    def forward(self, found: DetrOutput) -> Cloud:
        """(B, S) tokens -> (B, context_queries.centers, width) context features."""
        scene = found.scene
        scene.require(self.gather.grouping.centers, "context_queries.centers")
        xyz, queries = self.gather(scene.tokens)
        positions = (
            self.fourier(scene.normalised(scene.tokens.xyz)) if self.fourier else found.token_positions
        )
        _, memories = self.decoder(scene.tokens.features, positions)
        position = self.decoder.position(positions[:, : xyz.shape[1]])
        for block, memory in zip(self.decoder.blocks, memories, strict=True):
            queries = block(queries, position=position, memory=memory)
        return Cloud(xyz, self.decoder.norm(queries))


class ContextualAttention(Recordable):
    """Join each object's feature with summaries of the context and of the other objects."""

    def __init__(self, kind: ContextKind) -> None:
        super().__init__()
        self.kind = kind
        self.parts = {"none": 1, "knn": 2, "o4c": 2, "o4c+c4o": 3}[kind]
        self.o4c_gamma = nn.Parameter(torch.tensor(1.0)) if "o4c" in kind else None
        self.c4o_lambda = nn.Parameter(torch.tensor(1.0)) if "c4o" in kind else None

    def forward(self, objects: Cloud, context: Cloud | None) -> Tensor:
        """(B, P, width) objects and (B, Q, width) context queries -> (B, P, parts x width)."""
        joined = [objects.features]
        if context and self.o4c_gamma is not None:
            joined.append(self.o4c_gamma * self._summarise("o4c", objects.features, context))
        elif context:
            count = min(NEAREST_CONTEXTS, context.xyz.shape[1])
            nearest = ops.squared_distances(objects.xyz, context.xyz).topk(count, largest=False).indices
            joined.append(ops.batched_gather(context.features, nearest).mean(2))
        if self.c4o_lambda is not None:
            joined.append(self.c4o_lambda * self._summarise("c4o", joined[-1], objects))
        return torch.cat(joined, -1)

    def _summarise(self, name: str, queries: Tensor, cloud: Cloud) -> Tensor:
        weights = (queries * queries.shape[-1] ** -0.5 @ cloud.features.mT).softmax(-1)
        if self.records is not None:
            self.records.append({name: weights, "xyz": cloud.xyz})
        return weights @ cloud.features


class BoxTokens(nn.Module):
    """The box captioner's view of an object, on the detector's own boxes."""

    def __init__(self, config: BiCAConfig, channels: int, classes: int, width: int) -> None:
        super().__init__()
        self.encoder = BoxEncoder(channels, classes, width)
        self.neighbors = NeighborEncoder(
            config.local_boxes, width, config.detector.heads, config.detector.dropout
        )

    def forward(self, found: DetectorOutput, scene: Tensor, proposal: Tensor) -> Cloud:
        """(C, local_boxes, width) tokens, the object's own first."""
        names = "center", "size", "objectness", "class_prob"
        boxes = replace(
            found.detections, **{name: getattr(found.detections, name).detach() for name in names}
        )
        boxes = replace(boxes, foreground=boxes.foreground & ~repeats(boxes))
        return self.neighbors(self.encoder(found.scene.points, boxes), scene, proposal)


class Prompter(Recordable):
    """Give the caption decoder one prefix token per object, and the scene's tokens around it."""

    def __init__(self, config: BiCAConfig, detector: Detector, channels: int, classes: int) -> None:
        super().__init__()
        self.local_tokens, width = config.local_tokens, detector.width
        if config.local_objects > detector.proposals:
            raise InputError(f"local_objects cannot exceed the {detector.proposals} queries")
        self.attention = ContextualAttention(config.context)
        self.prefix = projector(self.attention.parts * width, width)
        if config.local_tokens:
            self.local = MLP([detector.memory_width, width, width], norm=False)
        self.details = TokenDetails(channels, width) if config.local_details else None
        self.objects = ObjectTokens(config.local_objects, classes, width) if config.local_objects else None
        self.boxes = BoxTokens(config, channels, classes, width) if config.local_boxes else None

    def forward(
        self,
        found: DetectorOutput,
        context: Cloud | None,
        scene: Tensor,
        proposal: Tensor,
        decoder: Captioner,
    ) -> Prompt:
        """(C,) scenes and proposals -> a (C, 1, width) prefix and (C, M, width) tokens to attend to."""
        joined = self.attention(Cloud(found.detections.query_xyz, found.features), context)
        start = decoder.place(self.prefix(ops.index_scenes(joined, scene, proposal)[:, None]), 0)
        if not self.local_tokens:
            return Prompt(start)
        rows = nearest_tokens(found, scene, proposal, self.local_tokens)
        tokens = self.local(found.memory)
        prompt, centers = Prompt(start, tokens, rows), []
        if self.details or self.objects or self.boxes:
            tokens = ops.index_flat(tokens, rows)
            if self.details:
                tokens = tokens + self.details(found, scene, proposal, rows)
            if self.objects:
                more, *centers = self.objects(found, scene, proposal)
                tokens = torch.cat([tokens, more], 1)
            if self.boxes:
                xyz, more = self.boxes(found, scene, proposal)
                start, tokens, centers = start + more[:, :1], torch.cat([tokens, more], 1), [*centers, xyz]
            prompt = Prompt(start, tokens)
        if self.records is not None:
            self.records.append(
                {"xyz": torch.cat([ops.index_flat(found.scene.tokens.xyz, rows), *centers], 1)}
            )
        return prompt


class BiCA(Network[DetectorOutput]):
    """Points to boxes, and each box's features, joined with its context, to a caption.

    Args:
        detector: Proposes the boxes. It is the whole network of a run without captions.
        context: Describes the room around them; None for Vote2Cap-DETR.
        prompter: Joins the two for each object.
        decoder: Writes the words.
    """

    def __init__(
        self,
        detector: Detector,
        context: ContextBranch | None = None,
        prompter: Prompter | None = None,
        decoder: Captioner | None = None,
    ) -> None:
        super().__init__()
        self.detector, self.grouping = detector, detector.backbone.grouping
        if prompter and decoder:
            self.context, self.prompter, self.decoder = context, prompter, decoder

    def prompt(self, found: DetectorOutput, scene: Tensor, proposal: Tensor) -> Prompt:
        return self.prompter(
            found, self.context(found) if self.context else None, scene, proposal, self.decoder
        )
