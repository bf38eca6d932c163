"""Results side by side: their means over seeds, the settings that differ, and paired intervals."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

import numpy as np

from densecap3d.formats.results import HEADINGS
from densecap3d.formats.tables import Cell, Figure, Table
from densecap3d.metrics.comparable import OFF, Result, common_ground, pool
from densecap3d.metrics.papers import PAPER_TABLES, SCANREFER_VALIDATION
from densecap3d.metrics.resampling import interval, scene_draws
from densecap3d.structures.errors import InputError


def compare_results(
    rows: Mapping[str, Sequence[Result]],
    scores: Sequence[str] = (),
    most_settings: int | None = None,
    *,
    published: bool = False,
) -> tuple[Table, list[str]]:
    """One table, and notes on what it leaves out. Results that cannot be compared raise an `InputError`.

    Args:
        rows: Each row's name and seeds. The first row is the baseline of the paired intervals.
        scores: The columns, as dotted names in the results. The first gets the paired intervals. By default
            they are the papers', at IoU 0.5.
        most_settings: How many of the settings that differ get a column; by default all.
        published: Add the rows of the paper that scores by the same protocol.

    Example:
        table, _ = compare_results(group_seeds([Result(run) for run in Path("runs").iterdir()]))
        print(to_markdown(table))
    """
    results = [result for row in rows.values() for result in row]
    caption, unsure = common_ground(results)
    notes = _note("The data is not fully checked: there is no data_fingerprint in", unsure)
    columns: dict[str, list[Cell]] = {"Run": list(rows)}
    if any(len(row) > 1 for row in rows.values()):
        columns["Seeds"] = [Figure(len(row)) for row in rows.values()]
        caption += " Mean and standard deviation over the seeds."

    settings = [_shared_settings(row) for row in rows.values()]
    differing = _differing(settings)
    shown = differing[:most_settings]
    columns |= {name: [own.get(name) for own in settings] for name in shown}
    if hidden := len(differing) - len(shown):
        caption += f" Further settings that differ: {hidden}, listed in the CSV format."
    notes += _notes_on_seeds(list(rows.values()))

    scores = scores or _usual_scores(results)
    for name in scores:
        columns[heading(name)] = [_summarise(name, row) for row in rows.values()]
    if len(rows) > 1 and scores and re.match("cider|bleu4|meteor|rouge", scores[0]):
        gains, lacking = _paired(list(rows.values()), scores[0])
        if any(gains):
            columns[f"{heading(scores[0])} gain"] = gains
            caption += " Gain over the first row, with a paired 95% interval over the scenes."
        notes += _note(f"No paired interval: no sentence scores add up to {scores[0]} in", lacking)
    table = Table(caption, columns)
    return _with_published(table, results[0], scores) if published else table, notes


def heading(name: str) -> str:
    """A score's name as papers print it: `CIDEr F1@0.5` for `cider_f1@0.5`. Other names stay as they are."""
    match = re.fullmatch(rf"({'|'.join(HEADINGS)})(_f1|_precision|_recall)?(@[\d.]+)?", name)
    if not match:
        return name
    return HEADINGS[match[1]] + (match[2] or "").replace("_", " ").replace("f1", "F1") + (match[3] or "")


def _shared_settings(row: Sequence[Result]) -> dict[str, str]:
    """A row's settings. The seeds of a named row may each have starting weights of their own."""
    return {
        name: ", ".join(dict.fromkeys(result.settings.get(name, value) for result in row))
        for name, value in row[0].settings.items()
    }


def _notes_on_seeds(rows: list[Sequence[Result]]) -> list[str]:
    """Why rows with equal settings stand apart, and which rows were put together on little evidence."""
    experiments = [row[0].experiment for row in rows]
    twins = [row[0] for row in rows if row[0].settings and experiments.count(row[0].experiment) > 1]
    unknown = [result for result in twins if result.of_unknown_weights]
    notes = _note("Not averaged unless named, as their checkpoints do not say what made them:", unknown)
    seeds = [result.seed for result in twins]
    if len(set(seeds)) < len(seeds):
        notes.append("Runs with the same settings are not averaged where two of them have the same seed.")
    older = [result for row in rows if len(row) > 1 for result in row if result.predates_provenance]
    return notes + _note("Averaged, though what made the weights is not recorded in", older)


def _with_published(table: Table, result: Result, scores: Sequence[str]) -> Table:
    """The table, and under it the rows of the paper that has the result's protocol."""
    paper = PAPER_TABLES.get(result.values["protocol"])
    if paper is None or result.values["boxes"] != "detected":
        raise InputError(
            f"--published: the papers score detected boxes under the protocol {' or '.join(PAPER_TABLES)}, "
            f"and {result.path} does not"
        )
    columns = {name: list(cells) for name, cells in table.columns.items()}
    for name, values in paper.rows.items():
        cells: dict[str, Cell] = {"Run": f"{name} ({paper.source})"}
        for score, value in zip(paper.scores, values, strict=True):
            if score in scores:
                cells[heading(score)] = Figure(value)
        for title, column in columns.items():
            column.append(cells.get(title))
    caption = f" Rows marked ({paper.source}) are its authors' figures on ScanRefer. {paper.remark}"
    if any(result.number(name) != count for name, count in SCANREFER_VALIDATION.items()):
        caption += " The other rows are from other data, and cannot be compared with them."
    return Table(table.caption + caption, columns)


def _differing(settings: list[dict[str, str]]) -> list[str]:
    """The names whose values differ between runs, starting with a few that tell all runs apart."""
    runs = [own for own in settings if own]

    def kinds(names: list[str]) -> int:
        return len({tuple(map(own.get, names)) for own in runs})

    names = sorted(dict.fromkeys(name for own in runs for name in own), key="model.name".__ne__)
    names = [name for name in names if any(own.get(name, OFF[0]) not in OFF for own in runs)]
    telling: list[str] = []
    for name in names:
        if kinds([*telling, name]) > kinds(telling):
            telling.append(name)
    return telling + [name for name in names if name not in telling and kinds([name]) > 1]


def _usual_scores(results: list[Result]) -> list[str]:
    """Those of the papers' columns that any result has, as F1 under the benchmark's protocol."""
    present = {name for result in results for name in result.values if result.number(name) is not None}
    forms = ([f"{name}_f1@0.5", f"{name}@0.5", name] for name in HEADINGS if name != "ar")
    return [name for names in forms for name in [*filter(present.__contains__, names)][:1]]


def _summarise(name: str, row: Sequence[Result]) -> Cell:
    if not (known := [value for result in row if (value := result.number(name)) is not None]):
        return None
    seeds = len(known) if len(known) < len(row) else None
    if isinstance(known[0], int) and len(set(known)) == 1 and heading(name) == name:  # a count
        return Figure(known[0], seeds=seeds)
    return Figure(fmean(known), stdev(known) if len(known) > 1 else None, seeds=seeds)


def _paired(rows: list[Sequence[Result]], score: str) -> tuple[list[Cell], list[Result]]:
    """Each row's gain over the first, and the results that lack the sentence scores for it."""
    sums = {result: result.by_scene(score) for row in rows for result in row}
    scenes = sorted(next(filter(None, sums.values()), ()))
    tables = {
        result: np.array([own[scene_id] for scene_id in scenes])
        for result, own in sums.items()
        if own and sorted(own) == scenes
    }
    lacking = [result for result in sums if result not in tables]
    gains: list[Cell] = [None] * len(rows)
    if len(scenes) > 1 and set(rows[0]).isdisjoint(lacking):
        weights = np.vstack([np.ones(len(scenes)), scene_draws(len(scenes))])  # the scenes themselves first

        def drawn(row: Sequence[Result]) -> np.ndarray:
            return np.mean([pool(score, weights @ tables[result]) for result in row], 0)

        baseline = drawn(rows[0])
        for index, row in enumerate(rows[1:], 1):
            if set(row).isdisjoint(lacking):
                gain = drawn(row) - baseline
                bounds = interval(gain[1:])
                gains[index] = Figure(float(gain[0]), low=bounds["low"], high=bounds["high"])
    return gains, lacking


def _note(text: str, results: list[Result]) -> list[str]:
    return [f"{text} {', '.join(str(result.path) for result in results)}"] if results else []
