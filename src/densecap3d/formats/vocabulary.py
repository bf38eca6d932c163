"""The vocabulary files of Scan2Cap, SpaCap3D and Vote2Cap-DETR."""

from pathlib import Path

from densecap3d.formats.limits import MAX_VOCABULARY_WORDS, check_count
from densecap3d.formats.textfiles import parse_id, read_json
from densecap3d.structures.errors import InputError
from densecap3d.text.vocabulary import SPECIALS, Vocabulary


def read_vocabulary(path: Path | str) -> Vocabulary:
    """The words of a JSON file's `word2idx` table."""
    content = read_json(Path(path))
    table = content.get("word2idx") if isinstance(content, dict) else None
    if not isinstance(table, dict):
        raise InputError(f"{path}: not a vocabulary, as it has no word2idx table")
    check_count(path, len(table), MAX_VOCABULARY_WORDS, "words")
    ids = {word: parse_id(index, path, f"the id of {word!r:.40}") for word, index in table.items()}
    if sorted(ids.values()) != list(range(len(ids))):
        raise InputError(f"{path}: the ids of its {len(ids):,} words repeat or leave gaps")
    words = sorted(ids, key=ids.__getitem__)
    if tuple(words[: len(SPECIALS)]) != SPECIALS:
        raise InputError(f"{path}: the first words must be {', '.join(SPECIALS)}")
    return Vocabulary(words)
