"""Describe a scan while recording the attention weights that the network uses."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from densecap3d import ops
from densecap3d.geometry.frame import Frame
from densecap3d.inference.selection import Selection
from densecap3d.models.attention import recording
from densecap3d.models.captioner import Prompt
from densecap3d.models.language import CaptionDecoder
from densecap3d.models.network import Found, Network
from densecap3d.models.spacap3d import SpaCap3D
from densecap3d.ops.suppression import MAX_IOU
from densecap3d.prediction.decoding import Method
from densecap3d.structures.attention import ObjectAttention, SceneAttention
from densecap3d.structures.detections import Proposals
from densecap3d.text.vocabulary import EOS, PAD, SPECIALS

if TYPE_CHECKING:
    from densecap3d.inference.model import Model, Prepared

Fields = dict[str, Tensor]
"""Fields of `ObjectAttention`, with a row for each kept proposal."""


def attend(
    model: "Model", prepared: "Prepared", found: Found, selection: Selection, method: Method
) -> SceneAttention:
    """The kept proposals, with the weights of every attention between their boxes and their words."""
    module, frame = model.module, prepared.frame
    (proposals,) = selection.scenes
    with model.running():
        kept = proposals.kept.nonzero()[:, 0]
        order = proposals.objectness[kept].argsort(descending=True, stable=True)  # as in a description
        objects, context_xyz = [ObjectAttention(row) for row in kept.tolist()], None
        if module.can_caption and objects:
            network, tokenizer = module.network, module.network.decoder.tokenizer
            prompt, fields, context = _prompt(network, found, kept.to(module.device))
            captions = method.write(network.decoder, prompt)
            # A late guide's decoder reads one token through cross-attention, so its weight is always 1.
            if isinstance(network.decoder, CaptionDecoder) and prompt.start.shape[1]:
                fields |= _rewrite(network.decoder, prompt, captions)
            if "relations" in fields:
                fields["relations"] = fields["relations"][:, order]
            for row, ids in enumerate(captions.tolist()):
                words = tuple(tokenizer.decode([index]) or SPECIALS[EOS] for index in ids if index != PAD)
                own = {name: _array(values[row]) for name, values in fields.items()}
                objects[row] = _object(objects[row].proposal, words, own, frame)
            proposals = replace(proposals, captions=list(map(tokenizer.decode, captions.tolist())))
            context_xyz = None if context is None else frame.to_file(_array(context))
    return SceneAttention(
        model.description(prepared, proposals, hidden=selection.hidden),
        [objects[row] for row in order.tolist()],
        frame.to_file(_array(proposals.query_xyz)),
        _owners(proposals, kept[order]),
        frame.axes,
        context_xyz,
    )


def _prompt(network: Network[Any], found: Found, kept: Tensor) -> tuple[Prompt, Fields, Tensor | None]:
    """The prompt of the kept proposals, the weights that went into it, and where the context queries are."""
    with recording(network) as records:
        prompt = network.prompt(found, torch.zeros_like(kept), kept)
    fields: Fields = {}
    context_xyz = None
    for record in records.get("prompter.attention", ()):
        fields |= {name: record[name][0, kept] for name in ("o4c", "c4o") if name in record}
        if "o4c" in record:
            context_xyz = record["xyz"][0]
    for record in records.get("prompter", ()):
        fields["token_xyz"] = record["xyz"]
    if isinstance(network, SpaCap3D) and network.context:
        depths = range(len(network.context.blocks))
        layers = [records[f"context.blocks.{depth}.self_attention"][0] for depth in depths]
        fields["neighbors"] = torch.cat([layer["weights"] for layer in layers])[:, :, kept].movedim(2, 0)
        if network.relations:
            logits = network.relations(**layers[-1], tokens=kept[None])[0]
            fields["relations"] = logits.softmax(-1).transpose(0, 1)
    return prompt, fields, context_xyz


def _rewrite(decoder: CaptionDecoder, prompt: Prompt, captions: Tensor) -> Fields:
    """The decoder's weights at each step of (K, T) captions.

    The decoder is causal, so one pass over a finished caption repeats the steps of the beam that wrote it.
    """
    with recording(decoder) as records:
        decoder.log_probs(prompt, captions[:, None])

    def steps(kind: str) -> Tensor:
        layers = [calls[0]["weights"] for name, calls in records.items() if name.endswith(kind)]
        return torch.stack(layers, 1)[..., -captions.shape[1] :, :]

    fields = {"target": steps("self_attention")[..., 0]}
    return fields | {"tokens": steps("cross_attention")} if prompt.context is not None else fields


def _object(
    proposal: int, words: tuple[str, ...], fields: dict[str, np.ndarray], frame: Frame
) -> ObjectAttention:
    """One object's record, without the steps that pad its caption, and in the file's frame."""
    for name in fields.keys() & {"target", "tokens"}:
        fields[name] = fields[name][:, :, : len(words)]
    if "token_xyz" in fields:
        fields["token_xyz"] = frame.to_file(fields["token_xyz"])
    return ObjectAttention(proposal, words, **fields)


def _owners(proposals: Proposals, rows: Tensor) -> np.ndarray:
    """Which of the (K,) objects at `rows` each proposal overlaps most; -1 if none as a duplicate would."""
    center, size = proposals.center, proposals.size
    iou = ops.box_iou(center[:, None], size[:, None], center[rows], size[rows]).nan_to_num()
    owner = torch.nn.functional.pad(iou, (1, 0), value=MAX_IOU).argmax(1) - 1
    owner[rows] = torch.arange(len(rows))
    return owner.numpy()


def _array(values: Tensor) -> np.ndarray:
    return values.float().cpu().numpy()
