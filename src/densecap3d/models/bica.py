"""BiCA (Kim et al., ECCV 2024): Vote2Cap-DETR with context queries and bi-directional attention."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from densecap3d.models.attention import BlockSpec, Recordable
from densecap3d.models.detr import DetrConfig, DetrDetector, DetrFound, QueryDecoder
from densecap3d.models.language import CaptionDecoder, Prompt
from densecap3d.models.layers import MLP, gather, pick, squared_distances, take
from densecap3d.models.network import Network
from densecap3d.models.pointnet import Cloud, SetAbstraction
from densecap3d.models.surroundings import ObjectTokens, TokenDetails
from densecap3d.structures.batch import Groups
from densecap3d.structures.errors import InputError, require_positive
from densecap3d.structures.inputs import Grouping

ContextKind = Literal["none", "knn", "o4c", "o4c+c4o"]
NEAREST_CONTEXTS = 16


@dataclass(frozen=True)
class BiCAConfig:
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
    """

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

    def __post_init__(self) -> None:
        require_positive(self, "context_layers", "caption_layers", "caption_hidden", "caption_length")
        if max(self.local_tokens, self.context_queries.centers) > (tokens := self.detector.interim.centers):
            raise InputError(f"local_tokens and context_queries.centers cannot exceed the {tokens} tokens")
        if self.local_objects > self.detector.queries.centers:
            raise InputError(f"local_objects cannot exceed the {self.detector.queries.centers} queries")
        if (self.local_details or self.local_objects) and not self.local_tokens:
            raise InputError("local_details and local_objects need local_tokens")


class ContextBranch(nn.Module):
    """Evenly spread queries with wide balls, decoded against the same tokens as the objects."""

    def __init__(self, config: BiCAConfig) -> None:
        super().__init__()
        width = config.detector.width
        self.gather = SetAbstraction(config.context_queries, width, [width] * 3)
        self.decoder = QueryDecoder(config.detector, config.context_layers)

    def forward(self, found: DetrFound) -> Cloud:
        xyz, queries = self.gather(found.tokens)
        positions = found.token_positions
        outputs, _ = self.decoder(
            queries, positions[:, : xyz.shape[1]], found.tokens.features, positions, False
        )
        return Cloud(xyz, outputs[-1])


class ContextualAttention(Recordable):
    """Join each object's feature with summaries of the context and of the other objects."""

    def __init__(self, kind: ContextKind) -> None:
        super().__init__()
        self.kind = kind
        self.parts = {"none": 1, "knn": 2, "o4c": 2, "o4c+c4o": 3}[kind]
        self.o4c_gamma = nn.Parameter(torch.tensor(1.0)) if "o4c" in kind else None
        self.c4o_lambda = nn.Parameter(torch.tensor(1.0)) if "c4o" in kind else None

    def forward(self, objects: Cloud, context: Cloud | None) -> Tensor:
        """(B, P, parts x width) features."""
        joined = [objects.features]
        if context and self.o4c_gamma is not None:
            joined.append(self.o4c_gamma * self._summarise("o4c", objects.features, context))
        elif context:
            count = min(NEAREST_CONTEXTS, context.xyz.shape[1])
            nearest = squared_distances(objects.xyz, context.xyz).topk(count, largest=False).indices
            joined.append(take(context.features, nearest).mean(2))
        if self.c4o_lambda is not None:
            joined.append(self.c4o_lambda * self._summarise("c4o", joined[-1], objects))
        return torch.cat(joined, -1)

    def _summarise(self, name: str, queries: Tensor, cloud: Cloud) -> Tensor:
        weights = (queries * queries.shape[-1] ** -0.5 @ cloud.features.mT).softmax(-1)
        if self.records is not None:
            self.records.append({name: weights, "xyz": cloud.xyz})
        return weights @ cloud.features


class Prompter(Recordable):
    """Give the caption decoder one prefix token per object, and the scene's tokens around it."""

    def __init__(self, config: BiCAConfig, channels: int) -> None:
        super().__init__()
        self.config, width = config, config.detector.width
        self.attention = ContextualAttention(config.context)
        self.prefix = nn.Sequential(
            nn.Linear(self.attention.parts * width, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, width),
        )
        if config.local_tokens:
            self.local = MLP([width] * 3, norm=False)
        self.details = TokenDetails(channels, width) if config.local_details else None
        self.objects = ObjectTokens(config.local_objects, width) if config.local_objects else None

    def forward(
        self,
        found: DetrFound,
        context: Cloud | None,
        scene: Tensor,
        proposal: Tensor,
        decoder: CaptionDecoder,
    ) -> Prompt:
        objects = Cloud(found.detections.query_xyz, found.queries)
        start = decoder.place(
            self.prefix(pick(self.attention(objects, context), scene, proposal)[:, None]), 0
        )
        if not self.config.local_tokens:
            return Prompt(start)
        distances = squared_distances(objects.xyz[scene, proposal, None], found.tokens.xyz[scene])[:, 0]
        nearest = distances.topk(self.config.local_tokens, largest=False).indices
        tokens, rows = self.local(found.memory), nearest + scene[:, None] * found.memory.shape[1]
        xyz = gather(found.tokens.xyz, rows)
        if self.details or self.objects:
            tokens = gather(tokens, rows)
            if self.details:
                tokens = tokens + self.details(found, scene, proposal, rows)
            if self.objects:
                more, centers = self.objects(found, scene, proposal)
                tokens, xyz = torch.cat([tokens, more], 1), torch.cat([xyz, centers], 1)
            memories = decoder.remember(tokens)
        else:  # the objects of a scene share one projection of its tokens
            memories = [memory.regroup(rows) for memory in decoder.remember(tokens)]
        if self.records is not None:
            self.records.append({"xyz": xyz})
        return Prompt(start, memories)


class BiCA(Network[DetrFound]):
    """The network for `channels` input channels and a vocabulary of `words`; the detector alone for 0."""

    def __init__(self, config: BiCAConfig, channels: int, words: int) -> None:
        super().__init__()
        detector = config.detector
        self.grouping = detector.tokens
        self.detector = DetrDetector(detector, channels)
        if not words:
            return
        self.context = None if config.context == "none" else ContextBranch(config)
        self.prompter = Prompter(config, channels)
        gelu = partial(nn.GELU, "tanh")
        spec = BlockSpec(
            detector.width,
            detector.heads,
            config.caption_hidden,
            detector.dropout,
            activation=gelu,
            hidden_dropout=False,
        )
        self.decoder = CaptionDecoder(
            spec,
            config.caption_layers,
            words,
            config.caption_length,
            cross=config.local_tokens > 0,
            tied=True,
        )
        for layer in self.decoder.modules():  # as GPT-2 starts
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=0.02)
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)

    def detect(self, points: Tensor, groups: Groups | None = None, *, for_loss: bool = False) -> DetrFound:
        return self.detector(points, groups, every_layer=for_loss)

    def prompt(self, found: DetrFound, scene: Tensor, proposal: Tensor) -> Prompt:
        return self.prompter(found, self.context and self.context(found), scene, proposal, self.decoder)
