"""The ablations that the papers report on ScanRefer's validation scans. We measured none of these."""

from typing import NamedTuple


class PaperTable(NamedTuple):
    """Rows of a paper's table."""

    source: str
    remark: str  # what a reader must know before comparing with them
    scores: tuple[str, ...]
    rows: dict[str, tuple[float, ...]]


PAPER_TABLES = {
    "vote2cap": PaperTable(
        "BiCA paper, Table 3",
        "That paper's Table 1 gives its full model a CIDEr of 80.14 without 2D input.",
        ("cider@0.5", "bleu4@0.5", "meteor@0.5", "rouge@0.5", "map@0.5", "ar@0.5"),
        {
            "Vote2Cap-DETR": (73.77, 38.21, 26.64, 54.71, 45.56, 67.77),
            "Vote2Cap-DETR++": (78.16, 39.72, 26.94, 55.52, 55.48, 70.89),
            "Instance queries only": (74.90, 40.67, 26.76, 55.31, 50.12, 69.49),
            "KNN context": (79.03, 41.36, 27.31, 56.76, 55.95, 69.62),
            "O4C": (81.22, 40.90, 27.39, 57.95, 56.91, 70.38),
            "O4C and C4O": (85.14, 42.27, 27.98, 59.37, 57.58, 72.68),
        },
    ),
    "scan2cap": PaperTable(
        "SpaCap3D paper, Table 2",
        "The authors' code reports the best of 100 evaluation seeds.",
        ("cider@0.5", "map@0.5"),
        {
            "A: late guide": (37.80, 30.97),  # the CIDEr is B's less the gap of 3.56 that the text states
            "B: early guide": (41.36, 32.14),
            "C: B with the encoder": (41.14, 33.45),
            "D: C with relations": (42.53, 34.44),
        },
    ),
}
"""By the protocol under which they were scored."""

SCANREFER_VALIDATION = {"scenes": 141, "objects": 2068}
