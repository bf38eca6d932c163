"""How large an input may be. Each limit is far above real use and is checked before the data is loaded."""

from pathlib import Path

from densecap3d.structures.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20
MAX_SCAN_BYTES = 2**30
MAX_CHECKPOINT_BYTES = 8 * 2**30
MAX_SCAN_POINTS = 10_000_000
MAX_OBJECTS = 10_000
MAX_CAPTION_TOKENS = 1_000
MAX_CAPTION_CHARACTERS = 20_000
MAX_VOCABULARY_WORDS = 200_000
MAX_ID = 1_000_000


def check_size(path: Path, limit: int) -> None:
    """Refuse a file that is missing, empty or longer than `limit` bytes."""
    if not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    size = path.stat().st_size
    if size == 0:
        raise InputError(f"{path}: the file is empty")
    check_count(path, size, limit, "bytes")


def check_count(where: Path | str, count: int, limit: int, what: str) -> None:
    """Refuse more than `limit` of something."""
    if count > limit:
        raise InputError(f"{where}: {count:,} {what}, more than the limit of {limit:,}")
