"""Vote2Cap-DETR++ (Chen et al., TPAMI 2024): separate caption queries, and positions in the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from densecap3d import ops
from densecap3d.models.attention import BlockSpec, Recordable
from densecap3d.models.captioner import Captioner, Prompt
from densecap3d.models.detr import BACKBONE_SETTINGS, DetrConfig, DetrOutput, QueryDecoder
from densecap3d.models.language import gpt2_decoder
from densecap3d.models.layers import Dropout, FourierEmbedding, Linear, projector, sinusoids
from densecap3d.models.network import Architecture, Network
from densecap3d.models.parts import Detector, Parts
from densecap3d.models.surroundings import nearest_tokens
from densecap3d.structures.errors import InputError, require_positive


@dataclass(frozen=True)
class Vote2CapPPConfig(Architecture):
    """The network's shape. The defaults are the paper's.

    Args:
        detector: The detector. Its width, heads and dropout serve the other parts too.
        caption_layers: Layers of the caption decoder.
        caption_hidden: Its feed-forward width.
        caption_length: The most tokens in a caption, `eos` included.
        local_tokens: How many tokens around the object the caption decoder attends to.
    """

    free = (*Architecture.free, "detector.sample", "detector.foreground")
    replaced: ClassVar = {"backbone": BACKBONE_SETTINGS, "captioner": ("caption_*",)}

    detector: DetrConfig = DetrConfig(sample="tokens", bounded_votes=True, refinements=3)
    caption_layers: int = 2
    caption_hidden: int = 1024
    caption_length: int = 32
    local_tokens: int = 128

    def __post_init__(self) -> None:
        require_positive(self, "caption_layers", "caption_hidden", "caption_length", "local_tokens")

    def build(self, channels: int, vocab_size: int, classes: Sequence[str], parts: Parts) -> "Vote2CapPP":
        if parts.detector:
            raise InputError(
                "Vote2Cap-DETR++ takes no other detector: its captions pass through its own's layers"
            )
        config, width = self.detector, self.detector.width
        detector = config.build(channels, classes, parts)
        if not vocab_size:
            return Vote2CapPP(detector)
        if parts.captioner:
            decoder = parts.captioner(width, vocab_size)
        else:
            spec = BlockSpec(width, config.heads, self.caption_hidden, config.dropout)
            decoder = gpt2_decoder(
                spec, self.caption_layers, vocab_size, self.caption_length, cross=True, first_position=2
            )
        return Vote2CapPP(
            detector, CaptionQueries(config), PositionPrompter(width, self.local_tokens), decoder
        )


class CaptionQueries(nn.Module):
    """A second set of queries in the detector's layers, told before each what the box queries hold."""

    def __init__(self, config: DetrConfig) -> None:
        super().__init__()
        width, dropout = config.width, config.head_dropout
        self.bridges = nn.ModuleList(
            nn.Sequential(
                *(
                    nn.LayerNorm(width),
                    Linear(width, width),
                    nn.LayerNorm(width),
                    nn.ReLU(),
                    Dropout(dropout),
                ),
                *(Linear(width, width), Dropout(dropout)),
            )
            for _ in range(config.decoder_layers)
        )

    def forward(self, found: DetrOutput, decoder: QueryDecoder) -> Tensor:
        """(B, P, width) caption features."""
        queries = found.decoder_inputs[0].queries
        for bridge, block, layer in zip(self.bridges, decoder.blocks, found.decoder_inputs, strict=True):
            queries = block(queries + bridge(layer.queries), position=layer.position, memory=layer.memory)
        return decoder.norm(queries)


class PositionPrompter(Recordable):
    """Two prefix tokens, for the object and its position, and the nearest tokens with their ranks."""

    ranks: Tensor

    def __init__(self, width: int, local_tokens: int) -> None:
        super().__init__()
        self.prefix, self.position, self.local = (projector(width, width) for _ in range(3))
        self.fourier = FourierEmbedding(width)
        self.register_buffer("ranks", sinusoids(local_tokens, width), persistent=False)

    def forward(
        self, found: DetrOutput, features: Tensor, scene: Tensor, proposal: Tensor, decoder: Captioner
    ) -> Prompt:
        """(C,) scenes and proposals -> a (C, 2, width) prefix and (C, local_tokens, width) tokens."""
        positions = self.fourier(found.scene.normalised(found.detections.query_xyz))
        own, place = (ops.index_scenes(values, scene, proposal) for values in (features, positions))
        start = decoder.place(torch.stack([self.prefix(own), self.position(place)], 1), 0)
        rows = nearest_tokens(found, scene, proposal, len(self.ranks))
        if self.records is not None:
            self.records.append({"xyz": ops.index_flat(found.scene.tokens.xyz, rows)})
        return Prompt(start, ops.index_flat(self.local(found.memory), rows) + self.ranks)


class Vote2CapPP(Network[DetrOutput]):
    """Points to boxes, and each box's caption query to a caption. See `BiCA` for the parts."""

    def __init__(
        self,
        detector: Detector,
        context: CaptionQueries | None = None,
        prompter: PositionPrompter | None = None,
        decoder: Captioner | None = None,
    ) -> None:
        super().__init__()
        self.detector, self.grouping = detector, detector.backbone.grouping
        if context and prompter and decoder:
            self.context, self.prompter, self.decoder = context, prompter, decoder

    def prompt(self, found: DetrOutput, scene: Tensor, proposal: Tensor) -> Prompt:
        return self.prompter(found, self.context(found, self.detector.decoder), scene, proposal, self.decoder)
