"""A checksum inside a file, by which we tell an output that is as we wrote it from one that was edited."""

import re

from xxhash import xxh3_64_hexdigest

BLANK = "xxh3-" + "0" * 16
"""Stands where the checksum goes, once or more."""
_CHECKSUM = re.compile(rb"xxh3-[0-9a-f]{16}")


def with_checksum(content: bytes) -> bytes:
    """The content with its own checksum in the place of each `BLANK`."""
    return content.replace(BLANK.encode(), f"xxh3-{xxh3_64_hexdigest(content)}".encode())


def is_unedited(content: bytes) -> bool:
    """Whether `with_checksum` gave this very content."""
    found = _CHECKSUM.search(content)
    return found is not None and with_checksum(content.replace(found[0], BLANK.encode())) == content
