"""The files that a mesh names: buffers, materials and textures."""

import io
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np

from densecap3d.formats.limits import MAX_SCAN_BYTES, check_count, check_size
from densecap3d.structures.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

FREE_PIXELS, PIXELS_PER_BYTE = 8192**2, 200
"""A mesh's textures may have so many pixels, and so many more for each byte of their files."""


class Texture:
    """An image, which is decoded once however many materials use it."""

    def __init__(self, image: "Image") -> None:
        self._image = image

    @cached_property
    def texels(self) -> np.ndarray:
        """(height, width, 3) uint8, from the bottom row up."""
        texels = np.asarray(self._image.convert("RGB"))[::-1]
        self._image.close()
        return texels


class SideFiles:
    """The files that a mesh names, from the mesh's own folder and from nowhere else."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.faults: list[str] = []
        self._contents: dict[Path, bytes] = {}
        self._textures: dict[bytes, Texture] = {}
        self._pixels, self._pixel_limit = 0, FREE_PIXELS

    @property
    def total_bytes(self) -> int:
        """The length of the mesh's own file and of those that were read so far."""
        return self.path.stat().st_size + sum(map(len, self._contents.values()))

    def read(self, name: str) -> bytes:
        """The content of a file. The name may be a URI, or a path on the machine that wrote the mesh."""
        folder, given = self.path.parent.resolve(), PureWindowsPath(name.strip())
        for relative in (given.as_posix(), unquote(given.as_posix()), given.name):
            if (file := (folder / relative).resolve()).is_relative_to(folder) and file.is_file():
                if file not in self._contents:
                    check_size(file, MAX_SCAN_BYTES)
                    self._contents[file] = file.read_bytes()
                return self._contents[file]
        self.faults.append(f"{name!r} is not in its folder")
        raise InputError(f"{self.path}: {self.faults[-1]}")

    def texture(self, name: str, data: bytes | None = None) -> Texture | None:
        """The image in `data`, or else in the named file. None, and a fault, if it cannot be read."""
        from PIL import Image

        try:
            data = self.read(name) if data is None else data
            if data in self._textures:
                return self._textures[data]
            image = Image.open(io.BytesIO(data))
        except (InputError, OSError, Image.DecompressionBombError):
            self.faults.append(f"{name!r} is not an image that can be read")
            return None
        self._textures[data] = Texture(image)
        self._pixels += image.width * image.height
        self._pixel_limit += PIXELS_PER_BYTE * len(data)
        return self._textures[data]

    def check_textures(self) -> None:
        """Refuse small images that would take gigabytes once they are decoded."""
        check_count(self.path, self._pixels, self._pixel_limit, "pixels in texture files of this length")
