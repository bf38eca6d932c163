"""The box captioner: it is given boxes with their classes, and reads their colours but no shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from densecap3d.models.attention import BlockSpec
from densecap3d.models.box_encoders import BoxEncoder, BoxOutput, LabelEncoder, NeighborEncoder
from densecap3d.models.captioner import Captioner, Prompt
from densecap3d.models.language import CaptionDecoder, gpt2_decoder
from densecap3d.models.network import Architecture, Network
from densecap3d.models.parts import Parts
from densecap3d.structures.batch import Boxes, Groups
from densecap3d.structures.classes import OTHERS
from densecap3d.structures.errors import InputError, require_positive, require_rates
from densecap3d.text.vocabulary import PAD, UNK

WORD_SCALE = 8
"""Brings the decoder's small word embeddings to the scale of a box's feature."""


@dataclass(frozen=True)
class BoxEncoderConfig:
    """The shape of the part that stands in a detector's place.

    Args:
        width: Channels of a box's feature, and of every later token.
        reads: "points" takes the room's extent and a mixture of each box's colours from the points. "boxes"
            needs no points: it takes the room from the boxes, and one colour for each.
        features: With "boxes", the length of the feature vector that each box comes with; 0 to read none.
    """

    width: int = 128
    reads: Literal["points", "boxes"] = "points"
    features: int = 0

    def __post_init__(self) -> None:
        if self.features < 0:
            raise InputError(f"the detector's features must be 0 or more, not {self.features}")
        if self.features and self.reads == "points":
            raise InputError("a box's features are read only with model.network.detector.reads set to boxes")


@dataclass(frozen=True)
class BoxCaptionerConfig(Architecture):
    """The network's shape.

    Args:
        detector: The encoder of single boxes.
        heads: Attention heads.
        dropout: Dropout in the transformer blocks.
        neighbors: How many boxes an object's caption is written from: its own, and the nearest.
        encoder_layers: Layers of self-attention among those.
        caption_layers: Layers of the caption decoder.
        caption_hidden: Its feed-forward width.
        caption_length: The most tokens in a caption, `eos` included.
    """

    free = (*Architecture.free, "neighbors")
    replaced: ClassVar = {"captioner": ("caption_*",)}

    detector: BoxEncoderConfig = BoxEncoderConfig()
    heads: int = 4
    dropout: float = 0.0
    neighbors: int = 16
    encoder_layers: int = 1
    caption_layers: int = 2
    caption_hidden: int = 256
    caption_length: int = 32

    def __post_init__(self) -> None:
        require_positive(self, "heads", "neighbors", "encoder_layers")
        require_positive(self, "caption_layers", "caption_hidden", "caption_length")
        require_rates(self, "dropout")
        if (width := self.detector.width) < 1 or width % (2 * self.heads):
            raise InputError(f"the width, {width}, must be a multiple of twice the {self.heads} heads")

    def build(self, channels: int, vocab_size: int, classes: Sequence[str], parts: Parts) -> "BoxCaptioner":
        if parts.backbone or parts.detector:
            raise InputError("the box captioner takes no backbone and no detector: it is given its boxes")
        width, reads_boxes = self.detector.width, self.detector.reads == "boxes"
        encoder: BoxEncoder | LabelEncoder
        if reads_boxes:
            encoder = LabelEncoder(len(classes), width, color=channels > 3, features=self.detector.features)
        elif channels > 3:
            encoder = BoxEncoder(channels, len(classes), width)
        else:
            raise InputError("the box captioner needs a channel beside xyz: set model.features.color")
        if not vocab_size:
            return BoxCaptioner(encoder)
        prompter = NeighborEncoder(
            self.neighbors, width, self.heads, self.dropout, self.encoder_layers, walls=reads_boxes
        )
        if parts.captioner:
            return BoxCaptioner(encoder, prompter, parts.captioner(width, vocab_size))
        spec = BlockSpec(width, self.heads, self.caption_hidden, self.dropout)
        decoder = gpt2_decoder(spec, self.caption_layers, vocab_size, self.caption_length, cross=True)
        return BoxCaptioner(encoder, prompter, decoder, classes if reads_boxes else ())


class BoxCaptioner(Network[BoxOutput]):
    """Given boxes to captions.

    Args:
        detector: Gives each box a feature. It finds none itself.
        prompter: Describes an object by the boxes around it.
        decoder: Writes the words.
        class_names: If given, each box also gets the decoder's embedding of its class's name. The decoder
            can then name a rare class by copying. It must be a `CaptionDecoder`.
    """

    needs_boxes = True

    def __init__(
        self,
        detector: BoxEncoder | LabelEncoder,
        prompter: NeighborEncoder | None = None,
        decoder: Captioner | None = None,
        class_names: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.detector, self.class_names = detector, class_names
        if prompter and decoder:
            self.prompter, self.decoder = prompter, decoder

    def detect(self, points: Tensor, groups: Groups | None = None, *, for_loss: bool = False) -> BoxOutput:
        raise InputError(
            "the box captioner finds no objects itself: name a model that does with --detector, "
            "or give the boxes with --boxes"
        )

    def locate(self, points: Tensor, groups: Groups | None, boxes: Boxes) -> tuple[BoxOutput, Tensor]:
        """Each box stands for itself."""
        slots = torch.arange(boxes.mask.shape[1], device=points.device)
        return self.detector.encode(points, boxes), slots.expand_as(boxes.mask)

    def prompt(self, found: BoxOutput, scene: Tensor, proposal: Tensor) -> Prompt:
        if self.class_names:
            names = found.detections.class_prob @ self._name_embeddings()
            found = replace(found, features=found.features + names)
        tokens = self.prompter(found, scene, proposal).features
        return Prompt(self.decoder.place(tokens[:, :1], 0), tokens)

    def _name_embeddings(self) -> Tensor:
        """(classes, width) the sum of each name's word embeddings, over the root of their number."""
        assert isinstance(self.decoder, CaptionDecoder)
        table = self.decoder.embedding.weight
        words = torch.tensor(self._name_words).to(table.device, non_blocking=True)  # (classes, longest)
        known = words > UNK
        summed = (F.embedding(words, table) * known[..., None]).sum(1)
        return WORD_SCALE * summed / known.sum(1, keepdim=True).clamp(min=1).sqrt()

    @cached_property
    def _name_words(self) -> list[list[int]]:
        """The padded word ids of each class's name. `OTHERS` is no word for an object."""
        names = ["" if name == OTHERS else name.lower().replace("_", " ") for name in self.class_names]
        words = [self.decoder.tokenizer.encode(name.split()) for name in names]
        longest = max(1, *map(len, words))
        return [own + [PAD] * (longest - len(own)) for own in words]
