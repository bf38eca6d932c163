"""The names that published checkpoints give to our weights."""

import re
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

Rules = Sequence[tuple[str, str]]
"""Substitutions that are applied to each name in turn. A name that becomes empty is dropped."""

_POINTNET: Rules = (
    (r"\.mlp(?:_module)?\.layer(\d)\.conv\.", r".mlp.linears.\1."),
    (r"\.mlp(?:_module)?\.layer(\d)\.bn\.bn\.", r".mlp.norms.\1."),
)


def _sequential(old: str, new: str, *layers: str) -> Rules:
    """Name the layers of an `nn.Sequential` in order; an empty name is a layer without weights."""
    return [(rf"^{old}\.{index}\.", f"{new}.{name}.") for index, name in enumerate(layers) if name]


_TWO_ROUNDS = ("linears.0", "norms.0", "", "linears.1", "norms.1", "", "output")
_WITH_DROPOUT = ("linears.0", "norms.0", "", "", "linears.1", "norms.1", "", "", "output")
_WITHOUT_NORM = ("linears.0", "", "linears.1")

VOTE2CAP: Rules = (
    (r".*(angle_|criterion\.|lm_head|masked_bias|wpe\.|\.(attn|crossattention)\.bias$).*", ""),
    *_POINTNET,
    (r"interim_downsampling", "interim"),
    (r"vote_query_generator\.set_abstraction", "gather_votes"),
    (r"pos_embedding\.gauss_B", "fourier.frequencies"),
    *_sequential("detector.vote_query_generator.FFN_vote", "detector.voting.mlp", *_TWO_ROUNDS),
    *_sequential("detector.encoder_to_decoder_projection.layers", "detector.decoder.project", *_TWO_ROUNDS),
    *_sequential("detector.query_projection.layers", "detector.decoder.position", *_WITHOUT_NORM),
    *_sequential("detector.mlp_heads.sem_cls_head.layers", "detector.class_head", *_WITH_DROPOUT),
    *_sequential("detector.mlp_heads.center_head.layers", "detector.center_head", *_WITH_DROPOUT),
    *_sequential("detector.mlp_heads.size_head.layers", "detector.size_head", *_WITH_DROPOUT),
    *_sequential("captioner.context_projector", "prompter.local", *_WITHOUT_NORM),
    (r"captioner\.feature_projector", "prompter.prefix"),
    (r"captioner\.transformer\.transformer", "decoder"),
    (r"\.(layers|h)\.", ".blocks."),
    (r"\.wte\.", ".embedding."),
    (r"\.ln_f\.", ".norm."),
    (r"\.(norm1|ln_1)\.", ".self_norm."),
    (r"(encoder.*)\.norm2\.", r"\1.feed_norm."),
    (r"\.(norm2|ln_cross_attn)\.", ".cross_norm."),
    (r"\.(norm3|ln_2)\.", ".feed_norm."),
    (r"\.(linear1|mlp\.c_fc)\.", ".expand."),
    (r"\.(linear2|mlp\.c_proj)\.", ".contract."),
    (r"\.(self_attn|attn)\.", ".self_attention."),
    (r"\.(multihead_attn|crossattention)\.", ".cross_attention."),
    (r"\.(out_proj|c_proj)\.", ".output."),
    (r"\.q_attn\.", ".query."),
    (r"cross_attention\.c_attn\.", "cross_attention.key+value."),
    (r"\.(in_proj_|c_attn\.)", ".query+key+value."),
    (r"^detector\.(tokenizer\.)|^detector\.encoder\.", r"detector.backbone.\1"),
)

VOTE2CAP_PP: Rules = (
    (r"revoting_module\.layer-", "refiners."),
    (r"detector\.interim_proj", "context.bridges"),
    (r"captioner\.tokenB_proj", "prompter.prefix"),
    (r"captioner\.pos_proj", "prompter.position"),
    (r"captioner\.context_projector", "prompter.local"),
    (r"captioner\.pos_emb3d\.gauss_B", "prompter.fourier.frequencies"),
    *VOTE2CAP,
)

SPACAP3D: Rules = (
    (r".*\.pe$", ""),
    *_POINTNET,
    (r"^backbone_net\.sa", "detector.backbone.level"),
    (r"^backbone_net\.fp1", "detector.backbone.up3"),
    (r"^backbone_net\.fp2", "detector.backbone.up2"),
    (r"^vgen\.conv1", "detector.voting.mlp.linears.0"),
    (r"^vgen\.conv2", "detector.voting.mlp.linears.1"),
    (r"^vgen\.conv3", "detector.voting.mlp.output"),
    (r"^vgen\.bn1", "detector.voting.mlp.norms.0"),
    (r"^vgen\.bn2", "detector.voting.mlp.norms.1"),
    (r"^proposal\.vote_aggregation", "detector.gather_votes"),
    *_sequential("proposal.proposal", "detector.head", *_TWO_ROUNDS),
    *_sequential("caption.relation_proposal", "relations", "first", "", "rest.linears.0", "", "rest.output"),
    *_sequential(
        "caption.model.src_embed.position_embedding_head",
        "context.position.mlp",
        "linears.0",
        "norms.0",
        "",
        "output",
    ),
    (r"^caption\.model\.tgt_embed\.0\.lut", "decoder.embedding"),
    (r"^caption\.model\.generator\.proj", "decoder.classifier"),
    (r"^caption\.model\.encoder", "context"),
    (r"^caption\.model\.decoder", "decoder"),
    (r"\.layers\.", ".blocks."),
    (r"sublayer\.0\.norm", "self_norm"),
    (r"(context.*)sublayer\.1\.norm", r"\1feed_norm"),
    (r"sublayer\.1\.norm", "cross_norm"),
    (r"sublayer\.2\.norm", "feed_norm"),
    (r"feed_forward\.w_1", "expand"),
    (r"feed_forward\.w_2", "contract"),
    (r"self_attn", "self_attention"),
    (r"src_attn", "cross_attention"),
    *(
        (rf"attention\.linears\.{i}", f"attention.{name}")
        for i, name in enumerate(("query", "key", "value", "output"))
    ),
    (r"a_2$", "weight"),
    (r"b_2$", "bias"),
)


def rename(weights: Mapping[str, Tensor], rules: Rules) -> Iterator[tuple[str, Tensor]]:
    """Our names, with 1 x 1 convolutions as matrices and packed `a+b` layers taken apart."""
    for name, value in weights.items():
        if re.search(r"\.h\.\d+\..*\.weight$", name):
            value = value.t()  # GPT-2 stores its matrices (inputs, outputs)
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        value = value.flatten(1) if value.ndim > 2 else value
        if packed := re.search(r"\w+(\+\w+)+", name):
            parts = packed[0].split("+")
            for part, chunk in zip(parts, value.chunk(len(parts)), strict=False):
                yield name.replace(packed[0], part), chunk
        elif name:
            yield name, value
