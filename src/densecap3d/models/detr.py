"""The Vote2Cap-DETR detector: a masked 3DETR encoder, vote queries, a transformer decoder and box heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from densecap3d import ops
from densecap3d.models.attention import BlockSpec, KeyValue
from densecap3d.models.fitting import BoxFitter, Fit
from densecap3d.models.layers import MLP, Dropout, FourierEmbedding, Linear, xavier_init
from densecap3d.models.parts import Backbone, Detector, Parts, Scene, Tokens, VoteOutput
from densecap3d.models.pointnet import Cloud, SetAbstraction, Voting
from densecap3d.ops.dense import radius_mask
from densecap3d.structures.batch import Groups
from densecap3d.structures.detections import Detections
from densecap3d.structures.errors import InputError, require_positive, require_rates, require_shares
from densecap3d.structures.inputs import Grouping

BACKBONE_SETTINGS = ("detector.token*", "detector.interim.*", "detector.encoder_*")


@dataclass(frozen=True)
class DetrConfig:
    """The detector's shape. The defaults are the papers'.

    Args:
        width: Channels of every token and query.
        heads: Attention heads.
        dropout: Dropout in the transformer blocks.
        tokens: The grouping that turns points into tokens.
        token_widths: The hidden widths of its MLP.
        interim: The grouping that thins the tokens after the first encoder layer.
        encoder_radii: For each encoder layer, how many metres a token sees.
        encoder_hidden: The feed-forward width of the encoder.
        queries: The grouping that turns votes into instance queries.
        sample: Where query positions are sampled: among the votes (BiCA) or the tokens (Vote2Cap-DETR).
        decoder_layers: Layers of the decoder.
        decoder_hidden: Its feed-forward width.
        head_dropout: Dropout in the box heads.
        sizes: A size is a share of the scene's extent, or the exponential of the head's output.
        foreground: Above 0, a head guesses the class and box size of each token's object, and the queries are
            sampled among only this share of the votes, those likeliest to be an object's.
        bounded_votes: A vote moves less than 0.5 m along each axis, as in Vote2Cap-DETR++.
        refinements: After this many decoder layers the queries move, as in Vote2Cap-DETR++.
        fit_points: Above 0, a second stage fits each box to this many of the input points around it.
    """

    width: int = 256
    heads: int = 4
    dropout: float = 0.1
    tokens: Grouping = Grouping(2048, 0.2, 64)
    token_widths: tuple[int, ...] = (64, 128)
    interim: Grouping = Grouping(1024, 0.4, 32)
    encoder_radii: tuple[float, ...] = (0.16, 0.64, 1.44)
    encoder_hidden: int = 128
    queries: Grouping = Grouping(256, 0.3, 16)
    sample: Literal["votes", "tokens"] = "votes"
    decoder_layers: int = 8
    decoder_hidden: int = 256
    head_dropout: float = 0.3
    sizes: Literal["share", "log"] = "share"
    foreground: float = 0.0
    bounded_votes: bool = False
    refinements: int = 0
    fit_points: int = 0

    def __post_init__(self) -> None:
        require_positive(self, "width", "heads", "encoder_hidden", "decoder_layers", "decoder_hidden")
        require_rates(self, "dropout", "head_dropout")
        if min(self.encoder_radii, default=0) <= 0:
            raise InputError("encoder_radii needs one radius or more, all above 0")
        if self.width % (2 * self.heads):
            raise InputError(f"the width, {self.width}, must be a multiple of twice the {self.heads} heads")
        if not self.tokens.centers >= self.interim.centers >= self.queries.centers:
            raise InputError("tokens, interim and queries must each have no more centers than the one before")
        require_shares(self, "foreground")
        if self.fit_points < 0:
            raise InputError("fit_points cannot be negative")
        if not 0 <= self.refinements <= self.decoder_layers:
            raise InputError(f"refinements must be from 0 to the {self.decoder_layers} decoder layers")

    def build(self, channels: int, classes: Sequence[str], parts: Parts) -> Detector:
        """This detector on the masked encoder, or the ones that are handed in."""
        backbone = parts.backbone(channels) if parts.backbone else MaskedEncoder(channels, self)
        if parts.detector:
            return parts.detector(backbone, classes)
        return DetrDetector(backbone, classes, self, channels)


class MaskedEncoder(Backbone):
    """3DETR's encoder: self-attention within a radius that grows, with fewer tokens after the first layer."""

    farthest_first = True

    def __init__(self, channels: int, config: DetrConfig = DetrConfig()) -> None:
        super().__init__()
        self.width, self.grouping, self.radii = config.width, config.tokens, config.encoder_radii
        self.tokenizer = SetAbstraction(config.tokens, channels - 3, [*config.token_widths, self.width])
        spec = BlockSpec(self.width, config.heads, config.encoder_hidden, config.dropout)
        self.blocks = spec.stack(len(self.radii))
        xavier_init(self.blocks)
        self.interim = SetAbstraction(config.interim, self.width, [self.width] * 3)

    def forward(self, points: Tensor, groups: Groups | None) -> Tokens:
        """(B, N, channels) -> (B, interim.centers, width)."""
        tokens, rows = self.tokenizer.sample(Cloud(points[..., :3].contiguous(), points[..., 3:]), groups)
        for depth, (block, radius) in enumerate(zip(self.blocks, self.radii, strict=True)):
            tokens = Cloud(tokens.xyz, block(tokens.features, radius_mask(tokens.xyz, radius)))
            if depth == 0:
                tokens = self.interim(tokens)
        return Tokens(rows[:, : tokens.xyz.shape[1]], tokens.features)


class BoxPredictions(NamedTuple):
    """The boxes of L decoder layers."""

    logits: Tensor  # (L, B, P, classes + 1), background last
    center: Tensor  # (L, B, P, 3)
    size: Tensor  # (L, B, P, 3)


class TokenPredictions(NamedTuple):
    """Each token's estimate of the object that it lies on."""

    logits: Tensor  # (B, S, classes + 1), background last
    log_size: Tensor  # (B, S, 3)


class DecoderLayer(NamedTuple):
    """What went into one layer of the decoder."""

    queries: Tensor  # (B, P, width)
    position: Tensor  # (B, P, width)
    memory: KeyValue


@dataclass(frozen=True)
class DetrOutput(VoteOutput):
    """The vote-query detector's output."""

    layers: BoxPredictions  # every layer's if they are for the loss, else the last one's
    token_positions: Tensor  # (B, S, width) the tokens' Fourier embedding
    token_predictions: TokenPredictions | None
    query_tokens: Tensor  # (B, P) the token whose vote each query started at
    refined_xyz: list[Tensor]  # with refinements, the (B, P, 3) positions that leave each layer
    decoder_inputs: list[DecoderLayer]
    fit: Fit | None  # the second stage's, whose boxes are the last of `layers`


class QueryDecoder(nn.Module):
    """The layers that refine queries against a scene's tokens."""

    def __init__(self, config: DetrConfig, token_width: int, width: int, layers: int) -> None:
        super().__init__()
        self.project = MLP([token_width, width, width])
        self.position = MLP([width] * 3, norm=False)
        self.blocks = BlockSpec(width, config.heads, config.decoder_hidden, config.dropout).stack(
            layers, cross=True
        )
        xavier_init(self.blocks)
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, token_positions: Tensor) -> tuple[Tensor, list[KeyValue]]:
        """(B, S, token_width) tokens -> the (B, S, width) memory, and each block's keys and values of it."""
        memory = self.project(tokens)
        keys = memory + token_positions
        return memory, [block.cross_attention.project_kv(keys, memory) for block in self.blocks]


class DetrDetector(Detector):
    """Tokens vote for object centres, and queries at those votes are decoded into boxes.

    With `config.fit_points`, the second stage reads the first `channels` of each input point.
    """

    def __init__(
        self, backbone: Backbone, classes: Sequence[str], config: DetrConfig = DetrConfig(), channels: int = 3
    ) -> None:
        super().__init__(backbone, config.width, config.queries.centers)
        self.config, self.memory_width, width = config, config.width, config.width
        self.voting = Voting(backbone.width, config.bounded_votes)
        self.gather_votes = SetAbstraction(config.queries, backbone.width, [width] * 3)
        self.fourier = FourierEmbedding(width)
        self.decoder = QueryDecoder(config, backbone.width, width, config.decoder_layers)
        self.class_head, self.center_head, self.size_head = (
            MLP([width] * 3, outputs, dropout=config.head_dropout) for outputs in (len(classes) + 1, 3, 3)
        )
        self.token_head = MLP([backbone.width, width], len(classes) + 1 + 3) if config.foreground else None
        self.refiners = nn.ModuleList(
            nn.Sequential(
                Linear(width, width),
                nn.LayerNorm(width),
                nn.ReLU(),
                Dropout(config.head_dropout),
                Linear(width, 3),
            )
            for _ in range(config.refinements)
        )
        self.fitter = (
            BoxFitter(config.fit_points, channels, width, len(classes)) if config.fit_points else None
        )

    def forward(self, scene: Scene, for_loss: bool) -> DetrOutput:
        """(B, S) tokens -> (B, P) boxes, from the last decoder layer or, `for_loss`, from each."""
        scene.require(self.proposals, "detector.queries.centers")
        votes, estimates = self.voting(scene.tokens), None
        if self.token_head:
            outputs = ops.full_precision(self.token_head(scene.tokens.features))
            estimates = TokenPredictions(*outputs.tensor_split([-3], -1))
        query_tokens = self._sample_queries(votes.xyz, estimates)
        xyz, queries = self.gather_votes(votes, ops.batched_gather(votes.xyz, query_tokens))

        token_positions = self.fourier(scene.normalised(scene.tokens.xyz))
        memory, memories = self.decoder(scene.tokens.features, token_positions)
        inputs, states, path = [], [], [xyz]
        for depth, (block, kv) in enumerate(zip(self.decoder.blocks, memories, strict=True)):
            if depth <= len(self.refiners):
                position = self.decoder.position(self.fourier(scene.normalised(xyz)))
            inputs.append(DecoderLayer(queries, position, kv))
            queries = block(queries, position=position, memory=kv)
            if depth < len(self.refiners):
                step = ops.full_precision(self.refiners[depth](self.decoder.norm(queries)))
                xyz = xyz + 0.2 * step.sigmoid() - 0.1
            states.append(queries)
            path.append(xyz)

        first = 0 if for_loss else len(states) - 1
        features = self.decoder.norm(torch.stack(states[first:]))  # (L, B, P, width)
        layers = self._boxes(features, torch.stack(path[first:-1]), scene.extent)
        fit = None
        if self.fitter:
            fit = self.fitter(scene.points, layers.center[-1], layers.size[-1], features[-1])
            fitted = layers.logits[-1] + fit.logits, fit.center, fit.size
            layers = BoxPredictions(*(torch.cat([a, b[None]]) for a, b in zip(layers, fitted, strict=True)))
        prob = layers.logits[-1].softmax(-1)
        foreground = prob.argmax(-1) < prob.shape[-1] - 1
        return DetrOutput(
            Detections(
                layers.center[-1], layers.size[-1], 1 - prob[..., -1], prob[..., :-1], foreground, xyz
            ),
            scene,
            features[-1],
            memory,
            votes.xyz,
            layers,
            token_positions,
            estimates,
            query_tokens,
            path[1:] if self.refiners else [],
            inputs,
            fit,
        )

    def _sample_queries(self, votes: Tensor, estimates: TokenPredictions | None) -> Tensor:
        """The (B, P) tokens at whose (B, S, 3) votes the queries start."""
        rows = torch.arange(votes.shape[1], device=votes.device).expand(len(votes), -1)
        if estimates:
            kept = max(int(self.config.foreground * votes.shape[1]), self.proposals)
            rows = estimates.logits.log_softmax(-1)[..., -1].topk(kept, largest=False).indices.sort().values
            votes = ops.batched_gather(votes, rows)
        if self.config.sample == "tokens":
            return rows[:, : self.proposals]
        return rows.gather(1, ops.farthest_point_sample(votes, self.proposals))

    def _boxes(self, features: Tensor, xyz: Tensor, extent: Tensor) -> BoxPredictions:
        heads = self.class_head, self.center_head, self.size_head
        logits, shift, size = (ops.full_precision(head(features)) for head in heads)
        size = size.sigmoid() * extent if self.config.sizes == "share" else size.clamp(-6, 4).exp()
        return BoxPredictions(logits, xyz + shift.sigmoid() - 0.5, size)
