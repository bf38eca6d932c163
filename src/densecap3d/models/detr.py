"""The Vote2Cap-DETR detector: a masked 3DETR encoder, vote queries, a transformer decoder and box heads."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from densecap3d import ops
from densecap3d.models.attention import Block, BlockSpec, Memory
from densecap3d.models.layers import MLP, flat_rows, full_precision, squared_distances, take, xavier_init
from densecap3d.models.network import Voted
from densecap3d.models.pointnet import Cloud, SetAbstraction, Voting
from densecap3d.structures.batch import Groups
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Detections
from densecap3d.structures.errors import InputError, require_positive, require_rates
from densecap3d.structures.inputs import Grouping

# Below this many tokens in a radius, the CPU gathers them instead of masking all the others.
FEW_NEIGHBORS = 16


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

    def __post_init__(self) -> None:
        require_positive(self, "width", "heads", "encoder_hidden", "decoder_layers", "decoder_hidden")
        require_rates(self, "dropout", "head_dropout")
        if min(self.encoder_radii, default=0) <= 0:
            raise InputError("encoder_radii needs one radius or more, all above 0")
        if self.width % (2 * self.heads):
            raise InputError(f"the width, {self.width}, must be a multiple of twice the {self.heads} heads")
        if not self.tokens.centers >= self.interim.centers >= self.queries.centers:
            raise InputError("tokens, interim and queries must each have no more centers than the one before")
        if not 0 <= self.foreground <= 1:
            raise InputError(f"foreground must be from 0 to 1, not {self.foreground}")


class Boxes(NamedTuple):
    """The predictions of L decoder layers."""

    logits: Tensor  # (L, B, P, classes + 1), background last
    center: Tensor  # (L, B, P, 3)
    size: Tensor  # (L, B, P, 3)


class Guesses(NamedTuple):
    """What S tokens say of the objects that they lie on."""

    logits: Tensor  # (B, S, classes + 1), background last
    log_size: Tensor  # (B, S, 3)


@dataclass(frozen=True)
class DetrFound(Voted):
    layers: Boxes  # every layer's if they are for the loss, else the last one's
    low: Tensor  # (B, 1, 3) the scene's lowest corner
    extent: Tensor  # (B, 1, 3)
    tokens: Cloud  # the encoder's output
    token_positions: Tensor  # (B, S, width) their Fourier embedding
    memory: Tensor  # (B, S, width) the tokens as the decoder reads them
    queries: Tensor  # (B, P, width) the decoder's output
    guesses: Guesses | None


class MaskedEncoder(nn.Module):
    """Self-attention within a radius that grows layer by layer, with fewer tokens after the first."""

    def __init__(self, config: DetrConfig) -> None:
        super().__init__()
        width, self.radii = config.width, config.encoder_radii
        self.blocks = BlockSpec(width, config.heads, config.encoder_hidden, config.dropout).stack(
            len(self.radii)
        )
        xavier_init(self.blocks)
        self.interim = SetAbstraction(config.interim, width, [width] * 3)

    def forward(self, tokens: Cloud) -> Cloud:
        for depth, (block, radius) in enumerate(zip(self.blocks, self.radii, strict=True)):
            tokens = Cloud(tokens.xyz, self._attend_within(block, tokens, radius))
            if depth == 0:
                tokens = self.interim(tokens)
        return tokens

    @staticmethod
    def _attend_within(block: Block, tokens: Cloud, radius: float) -> Tensor:
        xyz, features = tokens
        if xyz.is_cpu and xyz.shape[1] > 64 * FEW_NEIGHBORS:
            neighbors = flat_rows(ops.ball_query(xyz, xyz, radius, FEW_NEIGHBORS), xyz.shape[1]).flatten(0, 1)
            distinct = neighbors != neighbors[:, :1]
            distinct[:, 0] = True
            if (most := int(distinct.sum(1).max())) < FEW_NEIGHBORS:
                gather = partial(Memory.regroup, rows=neighbors[:, :most])
                return block(features, distinct[:, None, None, :most], visible=gather)
        return block(features, (squared_distances(xyz, xyz) < radius**2)[:, None])


class QueryDecoder(nn.Module):
    """Refine queries against the encoder's tokens."""

    def __init__(self, config: DetrConfig, layers: int) -> None:
        super().__init__()
        width = config.width
        self.project = MLP([width] * 3)
        self.position = MLP([width] * 3, norm=False)
        self.blocks = BlockSpec(width, config.heads, config.decoder_hidden, config.dropout).stack(
            layers, cross=True
        )
        xavier_init(self.blocks)
        self.norm = nn.LayerNorm(width)

    def forward(
        self, queries: Tensor, positions: Tensor, tokens: Tensor, token_positions: Tensor, every_layer: bool
    ) -> tuple[Tensor, Tensor]:
        """The (L, B, P, width) outputs of every layer or the last, and the projected tokens."""
        memory, position = self.project(tokens), self.position(positions)
        keys, outputs = memory + token_positions, []
        for block in self.blocks:
            queries = block(queries, position=position, memory=block.cross_attention.remember(keys, memory))
            outputs.append(queries)
        return self.norm(torch.stack(outputs if every_layer else outputs[-1:])), memory


class DetrDetector(nn.Module):
    """Points to a fixed number of box proposals."""

    frequencies: Tensor

    def __init__(self, config: DetrConfig, channels: int) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.tokenizer = SetAbstraction(config.tokens, channels - 3, [*config.token_widths, width])
        self.encoder = MaskedEncoder(config)
        self.voting = Voting(width)
        self.gather_votes = SetAbstraction(config.queries, width, [width] * 3)
        self.register_buffer("frequencies", torch.randn(3, width // 2))
        self.decoder = QueryDecoder(config, config.decoder_layers)
        self.class_head, self.center_head, self.size_head = (
            MLP([width] * 3, outputs, dropout=config.head_dropout) for outputs in (len(CLASSES) + 1, 3, 3)
        )
        self.token_head = MLP([width] * 2, len(CLASSES) + 1 + 3) if config.foreground else None

    def forward(self, points: Tensor, groups: Groups | None, every_layer: bool) -> DetrFound:
        xyz = points[..., :3].contiguous()
        low = xyz.amin(1, keepdim=True)
        extent = (xyz.amax(1, keepdim=True) - low).clamp(min=0.1)
        tokens, rows = self.tokenizer.sample(Cloud(xyz, points[..., 3:]), groups)
        tokens = self.encoder(tokens)
        rows = rows[:, : tokens.xyz.shape[1]]

        votes, guesses = self.voting(tokens), None
        if self.token_head:
            guesses = Guesses(*full_precision(self.token_head(tokens.features)).tensor_split([-3], -1))
        seeds = self.gather_votes(votes, self._query_positions(votes.xyz, guesses))
        token_positions, positions = (self._fourier((cloud.xyz - low) / extent) for cloud in (tokens, seeds))
        queries, memory = self.decoder(
            seeds.features, positions, tokens.features, token_positions, every_layer
        )

        logits, shift, size = (
            full_precision(head(queries)) for head in (self.class_head, self.center_head, self.size_head)
        )
        size = size.sigmoid() * extent if self.config.sizes == "share" else size.clamp(-6, 4).exp()
        layers = Boxes(logits, seeds.xyz + shift.sigmoid() - 0.5, size)
        prob = logits[-1].softmax(-1)
        foreground = prob.argmax(-1) < len(CLASSES)
        detections = Detections(
            layers.center[-1], size[-1], 1 - prob[..., -1], prob[..., :-1], foreground, seeds.xyz
        )
        return DetrFound(
            detections=detections,
            seed_rows=rows,
            seed_inputs=take(points, rows),
            votes=votes.xyz,
            layers=layers,
            low=low,
            extent=extent,
            tokens=tokens,
            token_positions=token_positions,
            memory=memory,
            queries=queries[-1],
            guesses=guesses,
        )

    def _query_positions(self, votes: Tensor, guesses: Guesses | None) -> Tensor:
        config, count = self.config, self.config.queries.centers
        if guesses:
            background = guesses.logits.log_softmax(-1)[..., -1]
            kept = max(int(config.foreground * votes.shape[1]), count)
            votes = take(votes, background.topk(kept, largest=False).indices.sort().values)
        if config.sample == "tokens":
            return votes[:, :count]  # the tokens are in farthest-point order
        return take(votes, ops.farthest_point_sample(votes, count))

    @torch.no_grad()
    def _fourier(self, unit_xyz: Tensor) -> Tensor:
        # Not a matrix product, which mixed precision would round.
        angles = (2 * torch.pi * unit_xyz[..., None] * self.frequencies).sum(-2)
        return torch.cat([angles.sin(), angles.cos()], -1)
