"""Captions as people read them."""

import re

UNSPACED = (
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer
    "\u3001-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese and Japanese
    "\uff01-\uff0f\uff1a-\uff20\uff61-\uff9f]"  # their wide punctuation, and narrow kana
)
"""A pattern for one character of the scripts that put no spaces between words."""

_UNSPACED_GAP = re.compile(f"(?<={UNSPACED}) | (?={UNSPACED})")
_CLOSING = re.compile(r" (?=[.,;:!?)%]|n't\b|'(?:s|m|d|re|ve|ll)?(?: |$))")
_JOINING = re.compile(r"(?<=\w) ([-/]) (?=\w)|(?<=\w) (') (?=(?:s|t|m|d|re|ve|ll)\b)")
_CAPITAL = re.compile(r"(?:^|(?<=[.!?] ))\w")
_PRONOUN = re.compile(r"\bi\b(?![.-]\w)")
_ENGLISH = re.compile(r"\b(?:the|this|that|it|is|and|with|you|my|want|see)\b|\bi(?: am\b|'(?:m|d|ve|ll)\b)")


def sentence(tokens: str) -> str:
    """A caption's tokens as prose: with capitals, attached punctuation and a full stop.

    >>> sentence("this is a brown chair . it 's by the desk")
    "This is a brown chair. It's by the desk."
    """
    text = _JOINING.sub(r"\1\2", " ".join(tokens.split()))
    text = re.sub(r'" (.*?) "', r'"\1"', _CLOSING.sub("", text)).replace("( ", "(").rstrip(",;:")
    if _ENGLISH.search(text):  # "i" is a word of Swedish, Polish and Italian too
        text = _PRONOUN.sub("I", text)
    text = _CAPITAL.sub(lambda letter: letter[0].upper(), _UNSPACED_GAP.sub("", text))
    if not text or text.rstrip('")').endswith((".", "!", "?")) or re.fullmatch(UNSPACED, text[-1]):
        return text
    return f"{text}."
