"""From tokens to prose. The function lives among the structures, whose records use it."""

from densecap3d.structures.prose import sentence

__all__ = ["sentence"]
