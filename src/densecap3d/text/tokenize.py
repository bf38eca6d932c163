"""Tokenisers for captions that come without tokens."""

import re

# nltk splits off only the last full stop of a text, and no hyphen or slash between words.
_JOINED = re.compile(r"(?<!\d)\.+|\.+(?!\d)|(?<=[^\W\d])[-/](?=[^\W\d])")
_QUOTES = {"``": '"', "''": '"'}


def tokenize(text: str) -> list[str]:
    """Lower-case words and punctuation marks as ScanRefer splits them. Needs none of nltk's data."""
    from nltk.tokenize import NLTKWordTokenizer  # slow to import, and most files bring their tokens

    spaced = _JOINED.sub(r" \g<0> ", text.lower())
    return [_QUOTES.get(token, token) for token in NLTKWordTokenizer().tokenize(spaced)]


def tokenize_utterance(text: str) -> list[str]:
    """Vote2Cap-DETR's rule for Nr3D: each character outside a-z and 0-9 is a token of its own."""
    return re.findall(r"[a-z0-9]+|\S", text.lower())
