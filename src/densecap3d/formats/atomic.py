"""Writing a file so that readers see all of it or none of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def naming(path: Path, scratch: Path | None = None) -> Iterator[None]:
    """Give this path to an error that has none, as a full disk's, or only that of a scratch file."""
    try:
        yield
    except OSError as error:
        if error.errno and str(error.filename) in ("None", str(scratch)):
            error.filename = str(path)
        raise


@contextmanager
def atomic_path(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which replaces `path` if the block ends well.

    With `durable` the data reaches the disk before the old file goes, so it survives a power cut too.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid4().hex}.partial")
    try:
        with naming(path, scratch):
            yield scratch
            if durable:
                with scratch.open("rb+") as file:
                    os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
