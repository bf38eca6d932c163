"""SpaCap3D (Wang et al., IJCAI 2022): VoteNet, a spatiality-guided encoder and an object-centric decoder."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d.models.attention import BlockSpec, recording
from densecap3d.models.language import CaptionDecoder, Prompt
from densecap3d.models.layers import MLP, Dropout, full_precision, pick, sinusoids, xavier_init
from densecap3d.models.network import Network
from densecap3d.models.pointnet import Cloud, SetAbstraction
from densecap3d.models.votenet import VoteNet, VoteNetConfig, VoteNetFound
from densecap3d.structures.batch import Groups
from densecap3d.structures.errors import InputError, require_positive, require_rates
from densecap3d.text.vocabulary import SOS

PositionKind = Literal["none", "sinusoid", "learned", "vote", "center", "box"]


@dataclass(frozen=True)
class SpaCap3DConfig:
    """The network's shape. The defaults are the paper's.

    Args:
        detector: The detector. Its width serves the transformer too.
        heads: Attention heads.
        hidden: The feed-forward width.
        dropout: Dropout in the transformer.
        encoder_layers: Layers of the encoder; 0 for none, and then no positions or relations either.
        position: What tells the encoder where a proposal is: nothing, a sinusoid or a learned vector for its
            rank, or an MLP on its vote centre, its box centre, or its box centre and size.
        relations: Supervise the last encoder layer with token-to-token spatial relations.
        decoder_layers: Layers of the decoder.
        guide: The object's token comes before the words (early) or through cross-attention (late).
        caption_length: The most tokens in a caption, `eos` included.
        vote_details: Add to an object's token the input channels, colour among them, of the points that voted
            for it. The paper does not.
    """

    detector: VoteNetConfig = VoteNetConfig()
    heads: int = 8
    hidden: int = 2048
    dropout: float = 0.1
    encoder_layers: int = 6
    position: PositionKind = "vote"
    relations: bool = True
    decoder_layers: int = 6
    guide: Literal["early", "late"] = "early"
    caption_length: int = 31
    vote_details: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "heads", "hidden", "decoder_layers", "caption_length")
        require_rates(self, "dropout")
        if self.detector.width % (2 * self.heads):
            raise InputError(
                f"the width, {self.detector.width}, must be a multiple of twice the {self.heads} heads"
            )


class StdNorm(nn.Module):
    """The layer norm of the published weights: it divides by the unbiased deviation plus 1e-6."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        # One fused kernel. Moving the epsilon under the root changes a unit-scale result by 1e-6.
        width = values.shape[-1]
        return F.layer_norm(values, [width], self.weight * (1 - 1 / width) ** 0.5, self.bias, 1e-12)


class Position(nn.Module):
    """Add to each proposal's feature where it is."""

    table: Tensor

    def __init__(self, config: SpaCap3DConfig) -> None:
        super().__init__()
        self.kind, width, count = config.position, config.detector.width, config.detector.proposals.centers
        self.dropout = Dropout(config.dropout if self.kind == "sinusoid" else 0.0)
        if self.kind == "sinusoid":
            self.register_buffer("table", sinusoids(count, width), persistent=False)
        elif self.kind == "learned":
            self.table = nn.Parameter(torch.empty(count, width))
        elif self.kind != "none":
            self.mlp = MLP([6 if self.kind == "box" else 3, width], width, bias=True)

    def forward(self, found: VoteNetFound) -> Tensor:
        match self.kind:
            case "none":
                return found.features
            case "sinusoid" | "learned":
                return self.dropout(found.features + self.table)
            case "vote":
                place = found.detections.query_xyz
            case "center":
                place = found.detections.center
            case "box":
                place = torch.cat([found.detections.center, found.signed_size], -1)
        return found.features + self.mlp(place)


class SpatialEncoder(nn.Module):
    """Self-attention among the proposals, with the foreground ones as keys."""

    def __init__(self, config: SpaCap3DConfig, spec: BlockSpec) -> None:
        super().__init__()
        self.position = Position(config)
        self.blocks = spec.stack(config.encoder_layers)
        self.norm = StdNorm(spec.width)
        xavier_init(self)

    def forward(self, found: VoteNetFound) -> Tensor:
        keys = found.detections.foreground
        mask = (keys | ~keys.any(1, keepdim=True))[:, None, None]
        tokens = self.position(found)
        for block in self.blocks:
            tokens = block(tokens, mask)
        return self.norm(tokens)


class RelationHead(nn.Module):
    """Where token i lies relative to token j, from the share of j's value that i takes in each head."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, width)
        self.rest = MLP([width, width], 9, norm=False)

    def forward(self, weights: Tensor, values: Tensor, tokens: Tensor) -> Tensor:
        """(B, K, K, 3 axes, 3 classes) logits for the pairs of (B, K) tokens.

        `weights` (B, heads, P, P) and `values` (B, heads, P, width / heads) are the last encoder layer's.
        """
        weights = weights.take_along_dim(tokens[:, None, :, None], 2).take_along_dim(tokens[:, None, None], 3)
        values = values.take_along_dim(tokens[:, None, :, None], 2)
        # The first layer is linear, so it maps each head's value once and the weights mix the results.
        mapped = torch.einsum("bhjd,ohd->bjho", values, self.first.weight.unflatten(1, (values.shape[1], -1)))
        hidden = torch.einsum("bhij,bjho->bijo", weights, mapped) + self.first.bias
        return full_precision(self.rest(hidden.relu())).unflatten(-1, (3, 3))


class SpaCap3D(Network[VoteNetFound]):
    """The network for `channels` input channels and a vocabulary of `words`; the detector alone for 0."""

    def __init__(self, config: SpaCap3DConfig, channels: int, words: int) -> None:
        super().__init__()
        self.grouping, self.guide = config.detector.level1, config.guide
        self.detector = VoteNet(config.detector, channels)
        if not words:
            return
        spec = BlockSpec(config.detector.width, config.heads, config.hidden, config.dropout, norm=StdNorm)
        self.context = SpatialEncoder(config, spec) if config.encoder_layers else None
        self.relations = RelationHead(spec.width) if self.context and config.relations else None
        gathering = config.detector.proposals, channels - 3, [spec.width] * 2
        self.prompter = SetAbstraction(*gathering) if config.vote_details else None
        self.decoder = CaptionDecoder(
            spec, config.decoder_layers, words, config.caption_length, cross=self.guide == "late", tied=False
        )
        xavier_init(self.decoder)

    def detect(self, points: Tensor, groups: Groups | None = None, *, for_loss: bool = False) -> VoteNetFound:
        return self.detector(points, groups)

    def prompt(self, found: VoteNetFound, scene: Tensor, proposal: Tensor) -> Prompt:
        features = found.features + self.context(found) if self.context else found.features
        if self.prompter:
            voters = Cloud(found.votes.detach(), found.seed_inputs[..., 3:])
            features = features + self.prompter(voters, found.detections.query_xyz.detach()).features
        token = pick(features, scene, proposal)[:, None]
        sos = self.decoder.embed(torch.full_like(scene[:, None], SOS), 0)
        if self.guide == "early":
            return Prompt(torch.cat([token, sos], 1))
        return Prompt(sos, self.decoder.remember(token))

    def prompt_and_relations(
        self, found: VoteNetFound, scene: Tensor, proposal: Tensor, tokens: Tensor
    ) -> tuple[Prompt, Tensor]:
        """The prompt, and from the same encoder pass the `RelationHead`'s logits for (B, K) tokens."""
        assert self.context and self.relations
        with recording(self.context.blocks[-1]) as records:
            prompt = self.prompt(found, scene, proposal)
        return prompt, self.relations(**records["self_attention"][0], tokens=tokens)
