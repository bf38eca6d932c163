"""How often the captions of some validations name their object, its colour and real neighbours."""

import argparse
from pathlib import Path

from benchmarks.study.truth import Truth

from densecap3d.formats.evidence import FOUND, read_evidence


def true_shares(evidence: Path, layouts: Path, names: Path) -> dict[str, float]:
    """The percentage of true statements of each kind, among the objects that were matched at IoU 0.5."""
    rows = {(row.scene_id, row.object_id): row for row in read_evidence(evidence) if row.outcome == FOUND}
    references = {key: [tuple(text.split()) for text in row.references] for key, row in rows.items()}
    captions = {key: row.caption or "" for key, row in rows.items()}
    judged = Truth(layouts, names, references).judge(captions)
    return {kind: counts["true"] for kind, counts in judged.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="run folders")
    parser.add_argument("--layouts", type=Path, required=True, help="ScanNet's true boxes, as for the study")
    parser.add_argument("--names", type=Path, required=True, help="each scan's object names by id, as JSON")
    args = parser.parse_args()
    for run in args.runs:
        shares = true_shares(run / "results.evidence.csv", args.layouts, args.names)
        print(run, *(f"{kind} {share:.1f}" for kind, share in shares.items()), sep="  ")


if __name__ == "__main__":
    main()
