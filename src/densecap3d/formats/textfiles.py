"""Text, JSON and delimited tables as people save them, with errors that name the file."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

from densecap3d.formats.limits import MAX_ID, MAX_TEXT_BYTES, check_size
from densecap3d.structures.errors import InputError

TITLE_ROWS = 20
"""How many lines are searched for a table's header."""


def read_text(path: Path) -> str:
    """The text of a UTF-8 file."""
    check_size(path, MAX_TEXT_BYTES)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def read_json(path: Path) -> Any:
    """The content of a JSON file. An object with a key twice is refused, since a value would be lost."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content = dict(pairs)
        if len(content) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{path}: an object has the key {key!r:.60} twice; keep one")
        return content

    text = read_text(path)
    try:
        return json.loads(text, object_pairs_hook=unique)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: cut short or not JSON ({error})") from None


def read_table(
    path: Path, required: Collection[str], optional: Collection[str] = ()
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's place, for messages, and its cells in the named columns.

    The header is the first line that has the required names, in any letter case, between commas,
    semicolons or tabs.
    """
    text = read_text(path)
    lines = io.StringIO(text)
    start, delimiter, header = _find_header(path, text, required)
    columns = {name: header.index(name) for name in (*required, *optional) if name in header}
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise InputError(f"{path}: more than one column is named {repeated[0]}")
    reader = csv.reader(islice(lines, start, None), delimiter=delimiter, strict=True)
    try:
        for row in reader:
            if not any(cell.strip() for cell in row):
                continue
            where = f"{path}, line {start + reader.line_num}"
            # Editors trim empty cells from the end of a line, but a short last line is a cut file.
            unfinished = lines.tell() == len(text) and not text.endswith("\n")
            if len(row) < (len(header) if unfinished else max(columns.values()) + 1) or any(
                row[len(header) :]
            ):
                raise InputError(f"{where}: {len(row)} cells under a header of {len(header)}")
            yield where, {name: row[column].strip() for name, column in columns.items()}
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: cut or badly quoted ({error})") from None


def _find_header(path: Path, text: str, required: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and lower-case names."""
    for (number, line), delimiter in product(enumerate(islice(io.StringIO(text), TITLE_ROWS), 1), ",;\t"):
        names = ["_".join(re.findall(r"[^\W_]+", cell.lower())) for cell in line.split(delimiter)]
        if set(required) <= set(names):
            return number, delimiter, names
    raise InputError(f"{path}: found no header with the columns {', '.join(required)}")


def parse_id(value: object, where: Path | str, field: str) -> int:
    """An id that was saved as a number or as text: 7, "7" or 7.0."""
    match = re.fullmatch(r"\s*([0-9]{1,10})(?:[.,]0{1,2})?\s*", str(value))
    if not match or int(match[1]) > MAX_ID:
        raise InputError(f"{where}: {field} is {value!r:.40}, not a whole number from 0 to {MAX_ID:,}")
    return int(match[1])
