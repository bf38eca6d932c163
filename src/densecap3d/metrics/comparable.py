"""Stored results: which may share a table, and which are seeds of one config."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from densecap3d.formats.evidence import evidence_path, read_evidence
from densecap3d.formats.results import UNKNOWN, read_results
from densecap3d.metrics.benchmark import f1
from densecap3d.structures.dotted import flatten
from densecap3d.structures.errors import InputError

# What a result says about how it came about; and of that, what changes no score or is stated elsewhere in it.
SETTINGS = ("config", "changes", "decoding", "beams", "precision", "checkpoint.phase", "data.fingerprint")
IDLE_SETTINGS = re.compile(
    r"""(config|changes)\.(seed_everything | ckpt_path | saving | wandb | compile
    | data\.(scans|annotations|cache|multiview|tokens|workers|eval_batch_size|predict_split)
    | evaluation\.(protocol|beams|decoding|meteor|blind_control|examples|cut|cross_entropy)
    | trainer\.(default_root_dir|accelerator|logger|profiler|log_every_n_steps|num_sanity_val_steps)
    | trainer\.(enable_\w+|max_epochs|max_steps|max_time))\b""",
    re.VERBOSE,
)
STARTING_WEIGHTS = {"model.init_from", "trained.start"}
"""Settings that may differ within a named row, as each seed may start from a detector of its own."""
OFF = ("null", "false", "0")
"""A setting with such a value agrees with a result from before that setting existed."""
DIGESTS = ("data.fingerprint", "code", "start")
BOXES = {
    "detected": "detected boxes",
    "truth": "true boxes",
    "file": "boxes from a file",
    "matched": "captions that came matched to objects",
}


class Result:
    """A run's `results.json`, or what `score --out` wrote.

    Args:
        path: The file, or the run's folder.
        phase: Take the best scores of this phase, instead of the last one's.
    """

    def __init__(self, path: Path | str, phase: str | None = None) -> None:
        self.path = Path(path, "results.json") if Path(path).is_dir() else Path(path)
        content = read_results(self.path)
        if not content["finished"]:
            raise InputError(f"{self.path}: this run was stopped before its end; resume it, or leave it out")
        self._per_object, phases = content.pop("per_object", None), content.pop("phases", {})
        self._of_fit = bool(phases)
        # Releases up to 0.2.0 wrote none. It is empty for weights that they trained.
        self.provenance: dict[str, Any] | None = content.pop("provenance", None)
        if not isinstance(self.provenance, dict | None):
            raise InputError(f"{self.path}: provenance is damaged")
        self.values = flatten(content | (phases[phase] if phase else {}))
        if not isinstance(self.values.get("protocol"), str):
            raise InputError(f"{self.path}: holds no scores")
        self.values.setdefault("boxes", "matched" if "matched" in content else "detected")
        if self.values.get("tokens") == "given" and str(content.get("annotations")).endswith(".json"):
            del self.values["tokens"]  # ScanRefer's, which a run gets under either setting

    @cached_property
    def settings(self) -> dict[str, str]:
        """All that may have changed the scores, except for the seed. Results of `score` have none."""
        settings = _settings(self.values)
        if not (made := self.provenance):
            return settings
        trained = {"start": made.get("start")}
        if not self._of_fit:  # whose own settings are those of its training
            recipe = {
                "config": made.get("recipe"),
                "changes": made.get("changes"),
                "code": made.get("code"),
                "precision": made.get("precision"),
                "data.fingerprint": made.get("data"),
            }
            trained |= _settings(flatten(recipe))
            trained["chosen_by"] = self.values.get("checkpoint.chosen_by")
        return settings | {
            f"trained.{name}": _spell(name, value)
            for name, value in trained.items()
            if value is not None and value != settings.get(name)
        }

    @property
    def experiment(self) -> frozenset[tuple[str, str]]:
        """What the seeds of an experiment share: the settings that are not turned off."""
        return frozenset((name, value) for name, value in self.settings.items() if value not in OFF)

    @property
    def seed(self) -> int | None:
        """The seed of the run that trained the weights, or else that of the command that scored them."""
        seed = (self.provenance or {}).get("seed", self.values.get("seed"))
        return seed if isinstance(seed, int) else None

    @property
    def of_unknown_weights(self) -> bool:
        """Whether it scores a checkpoint that does not say all that made it."""
        if self._of_fit or self.provenance is None:
            return False
        return self.provenance.get("start", UNKNOWN) == UNKNOWN

    @property
    def predates_provenance(self) -> bool:
        """Whether it is from a `validate` that did not yet record what made the weights."""
        return bool(self.settings) and not self._of_fit and self.provenance is None

    def number(self, name: str) -> float | None:
        """The number under a dotted name, if there is one."""
        return value if isinstance(value := self.values.get(name), int | float) else None

    def by_scene(self, score: str) -> dict[str, np.ndarray] | None:
        """Per scene: the sum of its sentence scores, its objects and its predictions, as means over seeds.

        None unless the sentence scores are at hand and add up to the result's own `score`.
        """
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        seen = set()
        for seed, scene_id, predictions, sentence in self._sentences(score.replace("_f1", "")):
            own = sums[scene_id]
            own[0] += sentence
            own[1] += 1
            if (seed, scene_id) not in seen:
                seen.add((seed, scene_id))
                own[2] += predictions or 0
        scenes = {scene_id: np.array(own) * len(sums) / len(seen) for scene_id, own in sums.items()}
        if not scenes or (stated := self.number(score)) is None:
            return None
        return scenes if abs(pool(score, np.sum(list(scenes.values()), 0)) - stated) < 1e-3 else None

    def _sentences(self, score: str) -> list[tuple[int, str, int | None, float]]:
        """Each object's seed, scene, number of predictions in that scene, and sentence score."""
        if self._per_object is None:
            rows = read_evidence(path) if (path := evidence_path(self.path)).exists() else ()
            return [(r.seed, r.scene_id, r.predictions, r.scores[score]) for r in rows if score in r.scores]
        name, _, threshold = score.partition("@")
        try:
            return [
                (0, row["scene_id"], row.get("predictions"), float(row[name]))
                for row in self._per_object
                if name in row and str(row.get("threshold", "")) == threshold
            ]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.path}: per_object is damaged ({error!r})") from None


def group_seeds(
    results: Sequence[Result], named: Mapping[str, list[Result]] | None = None
) -> dict[str, list[Result]]:
    """The rows of a table, by name. Runs share one if their settings are equal and their seeds are not.

    Args:
        results: All results, in the order of the table.
        named: Rows that the user has put together from some of those results.
    """
    places = [Path(os.path.abspath(result.path)) for result in results]  # noqa: PTH100 (links keep their names)
    if len({place.resolve() for place in places}) < len(places):
        raise InputError("a result is given twice")
    places = [place.parent if place.name == "results.json" else place for place in places]
    root = os.path.commonpath([place.parent for place in places])
    names = {result: str(place.relative_to(root)) for result, place in zip(results, places, strict=True)}

    rows = dict(named or {})
    for name, row in rows.items():
        _check_seeds(name, row)
    taken = {result for row in rows.values() for result in row}
    for row in _find_seeds([result for result in results if result not in taken]):
        name = ", ".join(names[result] for result in row)
        if name in rows:
            raise InputError(f"the name {name!r} is that of another row")
        rows[name] = row
    return dict(sorted(rows.items(), key=lambda item: results.index(item[1][0])))


def _find_seeds(results: Sequence[Result]) -> list[list[Result]]:
    configs = defaultdict(list)
    for result in results:
        configs[result.experiment].append(result)
    rows = []
    for alike in configs.values():
        seeds = {result.seed for result in alike} - {None}
        if len(seeds) == len(alike) and not any(result.of_unknown_weights for result in alike):
            rows.append(alike)
        else:
            rows += [[result] for result in alike]
    return rows


def _check_seeds(name: str, row: Sequence[Result]) -> None:
    """Refuse a named row whose results are known not to be seeds of one experiment."""
    for first, second in combinations(row, 2):
        pair = f"{name}: {first.path} and {second.path} are not two seeds of one experiment"
        if first.provenance and second.provenance:
            known = first.settings.keys() | second.settings.keys()
        else:  # results of different releases record different settings
            known = first.settings.keys() & second.settings.keys()
        for setting in sorted(known - STARTING_WEIGHTS):
            values = first.settings.get(setting), second.settings.get(setting)
            if values[0] != values[1]:
                raise InputError(f"{pair}: {setting} is {values[0]} and {values[1]}")
        if first.seed is not None and first.seed == second.seed:
            raise InputError(f"{pair}: both were trained with the seed {first.seed}")


def common_ground(results: Sequence[Result]) -> tuple[str, list[Result]]:
    """What all results were scored on, as a sentence; and those whose data could not be checked in full.

    Results that differ in it raise an `InputError`.
    """

    def require_same(what: str, *names: str, remedy: str = "") -> None:
        known = [(one.path, one.values[name]) for one in results for name in names if name in one.values]
        for path, value in known:
            if value != known[0][1]:
                raise InputError(
                    f"a table cannot mix {what}: {known[0][0]} has {known[0][1]!r:.80}, "
                    f"and {path} has {value!r:.80}{remedy}"
                )

    def differ(*names: str) -> bool:
        known = [one.values for one in results if names[0] in one.values]
        return len({repr([values.get(name) for name in names]) for values in known}) > 1

    require_same("protocols", "protocol")
    require_same("kinds of boxes", "boxes")
    require_same("data sets, and the numbers of scenes differ", "scenes")
    require_same("data sets, and the numbers of described objects differ", "objects")
    # A run without `data_fingerprint` has only that of all it read, which differs from `fit` to `validate`.
    checked = {one.values.get("data.fingerprint", "") for one in results if "data_fingerprint" in one.values}
    read = {
        one: one.values.get("data.fingerprint") for one in results if "data_fingerprint" not in one.values
    }
    unsure = [one for one in read if read[one] not in (checked or {read[results[0]]})]
    remedy = f". If the data is the same, `validate` {unsure[0].path.parent} again" if unsure else ""
    if unsure or differ("data_fingerprint"):  # on ScanRefer, both settings give the same tokens
        require_same("tokenisations", "tokens", "data.tokens", remedy=remedy)
    require_same("data sets, and the references or true boxes differ", "data_fingerprint")
    if unsure and differ("config.data.scans", "config.data.annotations"):
        require_same("data sets", "data.fingerprint", remedy=remedy)

    first = results[0]
    counts = [f"{int(count):,} {name}" for name in ("scenes", "objects") if (count := first.number(name))]
    boxes = BOXES.get(str(first.values["boxes"]), "other boxes")
    return ", ".join([f"Protocol {first.values['protocol']}", boxes, *counts]) + ".", unsure


def pool(score: str, sums: np.ndarray) -> np.ndarray:
    """The score, from (..., 3) sums of sentence scores, of objects and of predictions."""
    total, objects, predictions = sums.T
    return f1(total, objects, predictions) if "_f1" in score else total / objects


def _settings(values: Mapping[str, Any]) -> dict[str, str]:
    """The settings among a result's flattened values, as text."""
    settings = {}
    for name, value in values.items():
        if name in ("changes", "code"):
            counts = bool(value)
        else:
            counts = name in SETTINGS or name.partition(".")[0] in SETTINGS
        if counts and not IDLE_SETTINGS.match(name):
            settings[name.removeprefix("config.")] = _spell(name, value)
    return settings


def _spell(name: str, value: object) -> str:
    """A setting as text, in which 5.0 is 5."""
    if isinstance(value, list):
        return f"[{', '.join(_spell(name, item) for item in value)}]"
    if isinstance(value, str):
        return value[:8] if name in DIGESTS else value
    return json.dumps(value, ensure_ascii=False).removesuffix(".0")
