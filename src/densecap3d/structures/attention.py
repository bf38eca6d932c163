"""What a model attended to while it described a scan. Positions are in the frame and units of its file.

There are K objects, P proposals and S context queries, and a caption has T tokens. A field is None where the
network has no such part.
"""

from dataclasses import dataclass, field

import numpy as np

from densecap3d.structures.detections import Description


@dataclass(frozen=True)
class ObjectAttention:
    """The weights behind one object's caption. All but `target` sum to 1 on their last axis."""

    proposal: int  # its row among the proposals
    words: tuple[str, ...] = ()  # the T tokens as they were written, with `eos` unless the caption was cut
    target: np.ndarray | None = None  # (layers, heads, T) on the object's own token, while writing each word

    # BiCA
    o4c: np.ndarray | None = None  # (S,) on the context queries
    c4o: np.ndarray | None = None  # (P,) on the proposals
    tokens: np.ndarray | None = None  # (layers, heads, T, M) on the M scene tokens around it, for each word
    token_xyz: np.ndarray | None = None  # (M, 3)

    # SpaCap3D
    neighbors: np.ndarray | None = None  # (layers, heads, P) on the proposals, in the encoder
    # (K, 3, 3) for the model's x, y and z, the probabilities that each object lies on the high side of this
    # one, level with it, or on its low side
    relations: np.ndarray | None = None


@dataclass(frozen=True)
class SceneAttention:
    """A description, and for each of its objects, in the same order, the weights that made its caption."""

    description: Description = field(repr=False)
    objects: list[ObjectAttention] = field(repr=False)
    query_xyz: np.ndarray  # (P, 3) the position that each proposal grew from
    owner: np.ndarray  # (P,) the object that a proposal is or duplicates; -1 for none
    axes: np.ndarray  # (3, 3) the model's x, y and z as rows
    context_xyz: np.ndarray | None = None  # (S, 3)

    def by_object(self, weights: np.ndarray) -> np.ndarray:
        """Sum (..., P) weights on proposals into (..., K) weights on objects. The rest fell on no object."""
        return weights @ (self.owner[:, None] == np.arange(len(self.objects)))
