"""PyTorch files, read without running code from them and checked for damage."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from densecap3d.formats.atomic import atomic_path
from densecap3d.formats.limits import MAX_CHECKPOINT_BYTES, check_count, check_size
from densecap3d.formats.old_tensors import MAGIC, load_old_tensors
from densecap3d.structures.errors import InputError


def load_tensors(path: Path) -> Any:
    """The content of a PyTorch file, on the CPU."""
    check_size(path, MAX_CHECKPOINT_BYTES)
    with path.open("rb") as file:
        is_old = file.read(len(MAGIC)) == MAGIC
        file.seek(0)
        try:
            if is_old:
                return load_old_tensors(file.read())
            check_archive(path)
            return torch.load(file, map_location="cpu", weights_only=True)
        except InputError:
            raise
        except pickle.UnpicklingError:
            cause = (
                "it is not a PyTorch file, or it holds objects other than tensors, whose code we do not run"
            )
        except Exception as error:  # a damaged archive fails in many ways
            cause = f"it is cut short, damaged or not a PyTorch file ({type(error).__name__})"
    raise InputError(f"cannot read {path}: {cause}")


def check_archive(path: Path) -> None:
    """Compare the checksums that PyTorch writes and never reads. Files from before its 1.6 have none."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        # PyTorch does not compress, and weights hardly shrink if something else does.
        limit = min(MAX_CHECKPOINT_BYTES, 2**26 + 10 * path.stat().st_size)
        check_count(path, sum(one.file_size for one in members), limit, "bytes when unpacked")
        # PyTorch reads nothing from a member that one flipped bit has marked as a folder.
        if member := archive.testzip() or next((m.filename for m in members if m.external_attr & 0x10), None):
            raise InputError(f"{path} is damaged: {member} fails its checksum. Copy or download it again")


def save_tensors(content: Any, path: Path) -> None:
    """Write a PyTorch file, which replaces an earlier one only once it is whole and on the disk."""
    buffer = io.BytesIO()  # PyTorch's own writer hides the cause of a failed write
    torch.save(content, buffer)
    with atomic_path(path, durable=True) as scratch:
        scratch.write_bytes(buffer.getbuffer())
