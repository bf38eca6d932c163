"""`compare` for rows that may not all share a table."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from densecap3d.formats.tables import Table
from densecap3d.metrics.comparable import Result
from densecap3d.metrics.comparison import compare_results

GROUND = ("protocol", "boxes", "objects", "data_fingerprint")


def tables(rows: Mapping[str, Sequence[Result]], scores: Sequence[str]) -> list[Table]:
    """A table for each protocol and set of objects, with those of the scores that its rows have."""
    groups: dict[tuple[object, ...], dict[str, Sequence[Result]]] = defaultdict(dict)
    for name, seeds in rows.items():
        groups[tuple(map(seeds[0].values.get, GROUND))][name] = seeds
    found = []
    for group in groups.values():
        results = [result for seeds in group.values() for result in seeds]
        present = [name for name in scores if any(result.number(name) is not None for result in results)]
        found.append(compare_results(group, present, most_settings=0)[0])
    return found
