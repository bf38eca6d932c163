"""Tokenisers for captions that come without tokens."""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import chain

from densecap3d.structures.names import composed
from densecap3d.structures.prose import UNSPACED

# nltk splits off only the last full stop of a text, and no hyphen or slash between words.
_JOINED = re.compile(r"(?<!\d)\.+|\.+(?!\d)|(?<=[^\W\d])[-/](?=[^\W\d])")
_CHARACTER = re.compile(UNSPACED)
_QUOTES = {"``": '"', "''": '"'}
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_ATTACHED = re.compile(r"[^\W\d_]{2}(?:[.,;:!?]+[\"')]?|['\u2019]s)$")
_UNSPLIT = re.compile(UNSPACED * 2)


def tokenize(text: str) -> list[str]:
    """Lower-case words and punctuation marks as ScanRefer splits them. Needs none of nltk's data.

    Scripts without spaces between words, such as Chinese, are split into characters.
    """
    from nltk.tokenize import NLTKWordTokenizer  # slow to import, and most files bring their tokens

    spaced = _JOINED.sub(r" \g<0> ", composed(text).lower().translate(_STRAIGHT))
    spaced = _CHARACTER.sub(r" \g<0> ", spaced)
    return [_QUOTES.get(token, token) for token in NLTKWordTokenizer().tokenize(spaced)]


def tokenize_utterance(text: str) -> list[str]:
    """Vote2Cap-DETR's rule for Nr3D: each character outside a-z and 0-9 is a token of its own."""
    return re.findall(r"[a-z0-9]+|\S", text.lower())


def tokenize_words(text: str) -> list[str]:
    """The words without the punctuation marks, as in the `tokens` column of Nr3D and Sr3D."""
    return [token for token in tokenize(text) if any(map(str.isalnum, token))]


TOKENIZERS: dict[str, Callable[[str], list[str]]] = {
    "scanrefer": tokenize,
    "utterance": tokenize_utterance,
    "words": tokenize_words,
}


def tokenizer_behind(captions: Sequence[Sequence[str]]) -> str:
    """The name in `TOKENIZERS` of the rule that these tokenised captions follow."""
    if 100 * sum("." in tokens or "," in tokens for tokens in captions) < len(captions):
        return "words"
    words = set(filter(str.strip, chain.from_iterable(captions)))
    if "'" in words and all(tokenize_utterance(word) == [word] for word in words):
        return "utterance"
    return "scanrefer"


def count_prose(texts: Sequence[str], known: Collection[str] = ()) -> int:
    """How many texts have a capitalised, unsplit or punctuated word that is not a `known` token."""
    words = set(" ".join(texts).split()).difference(known)
    signs = {word for word in words if word.istitle() or _ATTACHED.search(word) or _UNSPLIT.search(word)}
    return sum(not signs.isdisjoint(text.split()) for text in texts) if signs else 0
