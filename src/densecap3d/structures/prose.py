"""Captions as people read them."""

import re

_CLOSING = re.compile(r" (?=[.,;:!?)%]|n't\b|'(?:s|m|d|re|ve|ll)?(?: |$))")
_JOINING = re.compile(r"(?<=\w) ([-/]) (?=\w)|(?<=\w) (') (?=(?:s|t|m|d|re|ve|ll)\b)")
_CAPITAL = re.compile(r"(?:^|(?<=[.!?] ))\w|\bi\b(?![.-]\w)")


def sentence(tokens: str) -> str:
    """A caption's tokens as prose: with capitals, attached punctuation and a full stop.

    >>> sentence("this is a brown chair . it 's by the desk")
    "This is a brown chair. It's by the desk."
    """
    text = _JOINING.sub(r"\1\2", " ".join(tokens.split()))
    text = re.sub(r'" (.*?) "', r'"\1"', _CLOSING.sub("", text)).replace("( ", "(").rstrip(",;:")
    text = _CAPITAL.sub(lambda letter: letter[0].upper(), text)
    return text if not text or text.rstrip('")').endswith((".", "!", "?")) else f"{text}."
