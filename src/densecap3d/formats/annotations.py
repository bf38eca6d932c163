"""Captions from ScanRefer, Nr3D, Sr3D and evaluation corpus files."""

import ast
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from densecap3d.formats.limits import MAX_CAPTION_CHARACTERS, MAX_CAPTION_TOKENS, check_count
from densecap3d.formats.textfiles import parse_id, read_json, read_table
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Annotation, References
from densecap3d.text.tokenize import count_prose, tokenize, tokenize_utterance

Tokens = Literal["given", "utterance"]

FOLDER_LAYOUTS = (
    ("ScanRefer_filtered_train.json", "ScanRefer_filtered_val.json"),
    ("ScanRefer_filtered.json",),
    ("ScanRefer_filtered_organized.json",),
    ("nr3d.csv",),
    ("nr3d_train.json", "nr3d_val.json"),
    ("sr3d.csv",),
)
"""The files that a folder stands for: those of the first row that it has any of."""

# ScanRefer has tokens made of spaces, so only the spaces that touch a word separate tokens.
_SEPARATOR = re.compile(r"(?<=[^ ]) | (?=[^ ])")


class AnnotationFile(NamedTuple):
    """The captions of one file."""

    annotations: list[Annotation]
    tokens: Tokens = "given"  # the rule that applied: only Nr3D's and Sr3D's records have a choice
    is_corpus: bool = False  # an evaluation corpus, whose captions are cut already


def read_annotations(path: Path | str, tokens: Tokens = "given") -> list[Annotation]:
    """Every caption in a ScanRefer file or folder, `nr3d.csv`, `sr3d.csv` or a corpus file, in order.

    Args:
        path: The file or folder.
        tokens: "given" takes the file's token lists, and tokenises captions that have none. "utterance"
            splits the text of Nr3D and Sr3D records as Vote2Cap-DETR does.
    """
    files = annotation_files(Path(path))
    return [note for file in files for note in read_annotation_file(file, tokens).annotations]


def read_annotation_file(path: Path, tokens: Tokens) -> AnnotationFile:
    """One file's captions, and how they were tokenised."""
    if path.suffix.lower() in (".csv", ".tsv"):
        rows = read_table(path, ("scan_id", "target_id"), ("instance_type", "utterance", "caption", "tokens"))
        file = AnnotationFile([_referit3d(where, row, tokens) for where, row in rows], tokens)
    else:
        file = _read_json(path, tokens)
    if not file.annotations:
        raise InputError(f"{path}: holds no captions")
    return file


def annotation_files(path: Path) -> list[Path]:
    """The file itself, or the caption files of a folder."""
    if not path.is_dir():
        return [path]
    for names in FOLDER_LAYOUTS:
        if files := [path / name for name in names if (path / name).exists()]:
            return files
    raise InputError(f"{path}: holds no ScanRefer_filtered_{{train,val}}.json, nr3d.csv or sr3d.csv")


def references(annotations: Iterable[Annotation]) -> References:
    """The captions grouped by object, in order of appearance."""
    grouped: References = {}
    for note in annotations:
        grouped.setdefault((note.scene_id, note.object_id), []).append(note.tokens)
    return grouped


def _read_json(path: Path, tokens: Tokens) -> AnnotationFile:
    content = read_json(path)
    if isinstance(content, dict) and any("|" in key for key in content):
        return AnnotationFile(list(_read_corpus(path, content)), is_corpus=True)
    annotations = []
    applied: Tokens = "given"
    left_out = 0
    for number, record in enumerate(_records(path, content), 1):
        where = f"{path}, record {number}"
        if not isinstance(record, dict):
            raise InputError(f"{where}: not a record with scene_id, object_id and description")
        fields = {key.strip().lower(): value for key, value in record.items()}
        targets = fields.get("object_ids")  # Multi3DRefer's captions name any number of objects
        if isinstance(targets, list) and "object_id" not in fields:
            if len(targets) != 1:
                left_out += 1
                continue
            fields["object_id"] = targets[0]
        if "target_id" in fields and "object_id" not in fields:
            annotations.append(_referit3d(where, fields, applied := tokens))
        else:
            annotations.append(_scanrefer(where, fields))
    if left_out:
        total = len(annotations) + left_out
        message = f"{path}: left out {left_out:,} of {total:,} captions, which describe no object or several"
        warnings.warn(message, stacklevel=2)
    return AnnotationFile(annotations, applied)


def _records(path: Path, content: Any) -> list[Any]:
    """A list as it is, or those of the organized file, which nests them by scan, object and annotation."""
    if isinstance(content, list):
        return content
    records = [content]
    for _ in range(3):
        if not all(isinstance(level, dict) for level in records):
            raise InputError(f"{path}: neither ScanRefer records nor a corpus keyed by scan|object id|name")
        records = [value for level in records for value in level.values()]
    return records


def _read_corpus(path: Path, corpus: dict[str, Any]) -> Iterator[Annotation]:
    entries = []
    for key, value in corpus.items():
        where, captions = f"{path}, key {key!r:.80}", value.get("gt") if isinstance(value, dict) else value
        if "|" not in key or not isinstance(captions, list):
            raise InputError(f"{where}: expected scan|object id|name with a list of captions")
        entries += [(where, key, _text(where, caption).strip()) for caption in captions]
    sample = [text for _, _, text in entries[:: len(entries) // 1000 + 1]]
    split = tokenize if 2 * count_prose(sample) > len(sample) else _SEPARATOR.split
    for where, key, text in entries:
        scene_id, object_id, name = [*key.split("|", 2), ""][:3]
        words = split(text)
        words = words[words[0] == "sos" : len(words) - (words[-1] == "eos")]
        yield _annotation(where, scene_id, object_id, name, words)


def _scanrefer(where: str, fields: dict[str, Any]) -> Annotation:
    words = fields.get("token") or fields.get("tokens") or tokenize(_text(where, fields.get("description")))
    return _annotation(
        where, fields.get("scene_id"), fields.get("object_id"), fields.get("object_name"), words
    )


def _referit3d(where: str, row: dict[str, Any], tokens: Tokens) -> Annotation:
    text = row.get("utterance") or row.get("caption")
    if tokens == "utterance":
        words = tokenize_utterance(_text(where, text))
    else:
        words = _token_list(where, row.get("tokens")) or tokenize(_text(where, text))
    return _annotation(where, row.get("scan_id"), row["target_id"], row.get("instance_type"), words)


def _token_list(where: str, cell: object) -> Any:
    try:
        return ast.literal_eval(cell) if cell and isinstance(cell, str) else cell
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise InputError(f"{where}: the tokens {cell!r:.60} are not a list like ['a', 'chair']") from None


def _text(where: str, text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{where}: the caption's text is missing")
    check_count(where, len(text), MAX_CAPTION_CHARACTERS, "characters in a caption")
    return text


def _annotation(where: str, scene_id: object, object_id: object, name: object, words: object) -> Annotation:
    if not isinstance(scene_id, str | int) or not str(scene_id).strip():
        raise InputError(f"{where}: the scan's id is missing")
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise InputError(f"{where}: the tokens are not a list of strings")
    check_count(where, len(words), MAX_CAPTION_TOKENS, "tokens in a caption")
    return Annotation(
        sys.intern(str(scene_id).strip()),
        parse_id(object_id, where, "the object's id"),
        str(name or ""),
        tuple(map(sys.intern, words)),
    )
