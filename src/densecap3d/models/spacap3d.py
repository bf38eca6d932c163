"""SpaCap3D (Wang et al., IJCAI 2022): VoteNet, a spatiality-guided encoder and an object-centric decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d import ops
from densecap3d.models.attention import BlockSpec, Records
from densecap3d.models.captioner import Captioner, Prompt
from densecap3d.models.language import CaptionDecoder
from densecap3d.models.layers import MLP, Dropout, sinusoids, xavier_init
from densecap3d.models.network import Architecture, Network
from densecap3d.models.parts import Detector, DetectorOutput, Parts, VoteOutput
from densecap3d.models.pointnet import Cloud, SetAbstraction
from densecap3d.models.votenet import VoteNetConfig, VoteNetOutput
from densecap3d.structures.errors import InputError, require_positive, require_rates

PositionKind = Literal["none", "sinusoid", "learned", "vote", "center", "box"]


@dataclass(frozen=True)
class SpaCap3DConfig(Architecture):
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

    free = (*Architecture.free, "relations")
    replaced: ClassVar = {
        "backbone": ("detector.level*",),
        "detector": ("detector.proposals.*",),
        "captioner": ("decoder_layers", "caption_length"),
    }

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

    def build(self, channels: int, vocab_size: int, classes: Sequence[str], parts: Parts) -> "SpaCap3D":
        detector = self.detector.build(channels, classes, parts)
        if not vocab_size:
            return SpaCap3D(detector)
        width, late = detector.width, self.guide == "late"
        spec = BlockSpec(width, self.heads, self.hidden, self.dropout, norm=StdNorm)
        encoder = SpatialEncoder(self, spec, detector.proposals) if self.encoder_layers else None
        relations = RelationHead(width) if encoder and self.relations else None
        voters = (
            SetAbstraction(self.detector.proposals, channels - 3, [width] * 2) if self.vote_details else None
        )
        if parts.captioner:
            decoder = parts.captioner(width, vocab_size)
        else:
            layers, length = self.decoder_layers, self.caption_length
            decoder = CaptionDecoder(spec, layers, vocab_size, length, cross=late, tied=False, sos=True)
            xavier_init(decoder)
        return SpaCap3D(detector, encoder, relations, voters, decoder, late)


class StdNorm(nn.Module):
    """The layer norm of the published weights: it divides by the unbiased deviation plus 1e-6."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        """(..., width) -> (..., width)."""
        # One fused kernel. Moving the epsilon under the root changes a unit-scale result by 1e-6.
        width = values.shape[-1]
        return F.layer_norm(values, [width], self.weight * (1 - 1 / width) ** 0.5, self.bias, 1e-12)


class Position(nn.Module):
    """Add to each proposal's feature where it is."""

    table: Tensor

    def __init__(self, config: SpaCap3DConfig, width: int, count: int) -> None:
        super().__init__()
        self.kind = config.position
        self.dropout = Dropout(config.dropout if self.kind == "sinusoid" else 0.0)
        if self.kind == "sinusoid":
            self.register_buffer("table", sinusoids(count, width), persistent=False)
        elif self.kind == "learned":
            self.table = nn.Parameter(torch.empty(count, width))
        elif self.kind != "none":
            self.mlp = MLP([6 if self.kind == "box" else 3, width], width, bias=True)

    def forward(self, found: DetectorOutput) -> Tensor:
        """The proposals' (B, P, width) features."""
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
                size = found.signed_size if isinstance(found, VoteNetOutput) else found.detections.size
                place = torch.cat([found.detections.center, size], -1)
        return found.features + self.mlp(place)


class SpatialEncoder(nn.Module):
    """Self-attention among the proposals, with the foreground ones as keys."""

    def __init__(self, config: SpaCap3DConfig, spec: BlockSpec, proposals: int) -> None:
        super().__init__()
        self.position = Position(config, spec.width, proposals)
        self.blocks = spec.stack(config.encoder_layers)
        self.norm = StdNorm(spec.width)
        xavier_init(self)

    def forward(self, found: DetectorOutput, records: Records | None = None) -> Tensor:
        """(B, P, width). `records` gets the last layer's attention."""
        keys = found.detections.foreground
        mask = (keys | ~keys.any(1, keepdim=True))[:, None, None]
        tokens = self.position(found)
        for depth, block in enumerate(self.blocks, 1):
            tokens = block(tokens, mask, records=records if depth == len(self.blocks) else None)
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
        first = rearrange(self.first.weight, "out (head d) -> out head d", head=values.shape[1])
        mapped = einsum(values, first, "b head j d, out head d -> b j head out")
        hidden = einsum(weights, mapped, "b head i j, b j head out -> b i j out") + self.first.bias
        logits = ops.full_precision(self.rest(hidden.relu()))
        return rearrange(logits, "b i j (xyz side) -> b i j xyz side", xyz=3)


class SpaCap3D(Network[DetectorOutput]):
    """Points to boxes, and each box's token, after attending to the others, to a caption.

    Args:
        detector: Proposes the boxes. It is the whole network of a run without captions.
        context: The encoder over the proposals.
        relations: The head that supervises its last layer in training.
        prompter: Pools the input channels of the points that voted for each proposal.
        decoder: Writes the words.
        late: The object's token reaches the decoder through cross-attention, and not before the words.
    """

    def __init__(
        self,
        detector: Detector,
        context: SpatialEncoder | None = None,
        relations: RelationHead | None = None,
        prompter: SetAbstraction | None = None,
        decoder: Captioner | None = None,
        late: bool = False,
    ) -> None:
        super().__init__()
        self.detector, self.grouping, self.late = detector, detector.backbone.grouping, late
        if decoder:
            self.context, self.relations, self.prompter, self.decoder = context, relations, prompter, decoder

    def prompt(
        self, found: DetectorOutput, scene: Tensor, proposal: Tensor, records: Records | None = None
    ) -> Prompt:
        """`records` gets what the `RelationHead` reads of the encoder."""
        features = found.features + self.context(found, records) if self.context else found.features
        if self.prompter:
            if not isinstance(found, VoteOutput):
                raise InputError("vote_details needs a detector that votes")
            voters = Cloud(found.votes.detach(), found.scene.inputs[..., 3:])
            features = features + self.prompter(voters, found.detections.query_xyz.detach()).features
        token = ops.index_scenes(features, scene, proposal)[:, None]
        return Prompt(token[:, :0], token) if self.late else Prompt(token)
