"""A pretrained causal language model from Hugging Face as the captioner."""

import inspect
import json
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d import ops
from densecap3d.models.attention import BlockSpec
from densecap3d.models.captioner import Captioner, Decoding, Prompt
from densecap3d.models.layers import Linear
from densecap3d.ops.indexing import flat_rows
from densecap3d.structures.errors import InputError
from densecap3d.text.vocabulary import EOS, PAD, SPECIALS, Vocabulary

SHIFT = len(SPECIALS)
"""Our ids are the language model's plus this, after our own markers."""
CACHE_KEYWORDS = ("cache", "past_key_values")
"""What newer and older releases of `transformers` call a model's cache."""


class PieceTokenizer:
    """A language model's own tokeniser, on captions whose words are joined by spaces."""

    def __init__(self, pieces: Any) -> None:
        self.pieces = pieces
        pieces.no_padding()
        pieces.no_truncation()
        pieces.encode_special_tokens = True  # a caption that spells one means the letters

    def encode(self, tokens: Iterable[str]) -> list[int]:
        return [
            index + SHIFT
            for index in self.pieces.encode(" " + " ".join(tokens), add_special_tokens=False).ids
        ]

    def decode(self, ids: Iterable[int]) -> str:
        written = takewhile(lambda index: index not in (EOS, PAD), ids)
        return " ".join(self.pieces.decode([index - SHIFT for index in written if index >= SHIFT]).split())


class PretrainedCaptioner(Captioner):
    """Turns the prompt into a prefix of the language model's embeddings, from which that writes on.

    Args:
        width: Channels of the prompt.
        vocab_size: Not used, as the model has its own words.
        name: A causal language model on the Hugging Face hub, or a folder with one.
        tune: Train the language model too, and not only its prefix.
        prefix: How many tokens sum up the object and its surroundings.
        length: The most pieces in a caption, its end included.
    """

    scale: Tensor  # the spread of the language model's embeddings

    def __init__(
        self,
        width: int,
        vocab_size: int,
        name: str = "distilbert/distilgpt2",
        tune: bool = False,
        prefix: int = 8,
        length: int = 36,
    ) -> None:
        super().__init__()
        if min(prefix, length) < 1:
            raise InputError("the captioner's prefix and length must be 1 or more")
        self.name, self.tune, self.length = name, tune, length
        self.queries = nn.Parameter(torch.randn(prefix, width))
        self.blocks = BlockSpec(width, 2, 4 * width, 0.0).stack(2, cross=True)
        self.norm = nn.LayerNorm(width)

    def setup(self, vocabulary: Vocabulary, exported: Mapping[str, str] | None) -> None:
        try:
            import tokenizers
            import transformers
        except ImportError:
            raise InputError(
                "a pretrained captioner needs the extra `transformers`: pip install transformers"
            ) from None
        causal, safe = transformers.AutoModelForCausalLM, {"trust_remote_code": False, "dtype": torch.float32}
        if exported:
            model = causal.from_config(
                transformers.AutoConfig.for_model(**json.loads(exported["config"])), **safe
            )
            self.exported = dict(exported)
        else:
            try:
                model = causal.from_pretrained(self.name, **safe)
                pieces = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot load {self.name} as a causal language model: {error}") from None
            if pieces.eos_token_id is None:
                raise InputError(f"{self.name} has no token that ends a text")
            config = {
                key: value
                for key, value in model.config.to_dict().items()
                if key not in ("_name_or_path", "auto_map")
            }
            self.exported = {"config": json.dumps(config), "tokenizer": pieces.backend_tokenizer.to_str()}
            self.exported["end"] = str(pieces.eos_token_id)
        self.tokenizer, self.end = (
            PieceTokenizer(tokenizers.Tokenizer.from_str(self.exported["tokenizer"])),
            int(self.exported["end"]),
        )
        self.language_model = model.train(self.tune).requires_grad_(self.tune)
        embeddings = model.get_input_embeddings()
        self.project = Linear(self.queries.shape[1], embeddings.weight.shape[1])
        self.register_buffer("scale", embeddings(torch.arange(embeddings.num_embeddings)).std().detach())

    def export(self) -> dict[str, str]:
        return self.exported

    def embed_prompt(self, prompt: Prompt) -> Tensor:
        """(C, L + prefix, hidden): the prompt's own tokens, then learned ones that have read its context."""
        start, context, rows = prompt
        context = start if context is None else context if rows is None else ops.index_flat(context, rows)
        tokens = torch.cat([start, self.queries.expand(len(start), -1, -1)], 1)
        for block in self.blocks:
            tokens = block(tokens, memory=block.cross_attention.project_kv(context, context))
        return self.project(self.norm(tokens)) * self.scale

    def embed(self, words: Tensor) -> Tensor:
        """(..., T) of our ids -> (..., T, hidden). Markers stand as the end of a text."""
        return self.language_model.get_input_embeddings()(
            torch.where(words >= SHIFT, words - SHIFT, self.end)
        )

    def word_log_probs(self, states: Tensor) -> Tensor:
        """The language model's (..., pieces) logits -> log-probabilities under our ids."""
        logits = F.pad(ops.full_precision(states), (SHIFT, 0), value=-torch.inf)
        logits[..., EOS] = states[..., self.end]
        logits[..., self.end + SHIFT] = -torch.inf
        return logits.log_softmax(-1)

    def log_probs(self, prompt: Prompt, captions: Tensor) -> Tensor:
        prefix, words = self.embed_prompt(prompt), captions.flatten(0, 1)
        inputs = torch.cat(
            [prefix.repeat_interleave(captions.shape[1], 0).float(), self.embed(words[:, :-1])], 1
        )
        logits = self.language_model(
            inputs_embeds=inputs, use_cache=False, logits_to_keep=_last(words.shape[1], inputs)
        ).logits
        pieces = torch.where(words >= SHIFT, words - SHIFT, self.end)
        losses = F.cross_entropy(
            ops.full_precision(logits[:, -words.shape[1] :]).flatten(0, 1), pieces.flatten(), reduction="none"
        )
        return -losses.view(captions.shape) * (captions != PAD)

    def begin(self, prompt: Prompt, count: int, *, forks: bool) -> Decoding:
        return _PretrainedDecoding(self, self.embed_prompt(prompt).float(), count)


def _last(count: int, inputs: Tensor) -> Tensor:
    """The last positions by index. A slice is not contiguous, so a frozen head would take it row by row."""
    return torch.arange(-count, 0, device=inputs.device)


class _PretrainedDecoding(Decoding):
    """Uses the model's own cache, or runs whole captions again if it has none that can be reordered."""

    def __init__(self, captioner: PretrainedCaptioner, prefix: Tensor, count: int) -> None:
        self.captioner, self.count, self.inputs = captioner, count, prefix
        self.cache: Any = None
        arguments = inspect.signature(captioner.language_model.forward).parameters
        self.keyword = next((name for name in CACHE_KEYWORDS if name in arguments), "")
        self._run(prefix)
        self._reorder(torch.arange(len(prefix), device=prefix.device).repeat_interleave(count))
        self.log_probs = self.log_probs.expand(-1, count, -1)

    def extend(self, words: Tensor, parents: Tensor | None) -> None:
        if parents is not None and self.count > 1:
            self._reorder(flat_rows(parents, self.count).flatten())
        self.inputs = torch.cat([self.inputs, self.captioner.embed(words.reshape(-1, 1))], 1)
        self._run(self.inputs if self.cache is None else self.inputs[:, -1:])
        self.log_probs = self.log_probs.view(*words.shape, -1)

    def keep(self, objects: Tensor) -> None:
        self._reorder(
            (objects[:, None] * self.count + torch.arange(self.count, device=objects.device)).flatten()
        )
        self.log_probs = self.log_probs[objects]

    def _run(self, inputs: Tensor) -> None:
        cache = {} if self.cache is None else {self.keyword: self.cache}
        output = self.captioner.language_model(
            inputs_embeds=inputs, use_cache=bool(self.keyword), logits_to_keep=_last(1, inputs), **cache
        )
        self.cache = output.get(self.keyword)
        self.log_probs = self.captioner.word_log_probs(output.logits[:, -1:])

    def _reorder(self, rows: Tensor) -> None:
        self.inputs = self.inputs[rows]
        if self.cache is not None:
            self.cache.reorder_cache(rows)
