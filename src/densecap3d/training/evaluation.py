"""The callback that scores validation scans."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from rich.console import Console
from rich.text import Text

from densecap3d.formats.evidence import ObjectEvidence, evidence_path, write_evidence
from densecap3d.metrics import THRESHOLDS, Evaluator, Protocol, Report, SceneResult, summarise_seeds
from densecap3d.metrics.corpus import METRICS
from densecap3d.metrics.cut import JudgedBoxes, detection_cut, judge_boxes
from densecap3d.metrics.meteor import Meteor
from densecap3d.prediction.decoding import DecodingName, Method
from densecap3d.structures.batch import Batch
from densecap3d.structures.errors import InputError, require_positive, require_shares
from densecap3d.training import likelihood
from densecap3d.training.callback import RunCallback
from densecap3d.training.given import GivenBoxes
from densecap3d.viz.tables import print_scores

MODEL, BLIND = "model", "blind control"
DETECTOR_SCORES = ("map", "ar")


class Evaluation(RunCallback):
    """Scores captions and boxes at IoU 0.25 and 0.5 in one pass, captioning only the proposals that count.

    Args:
        protocol: By default that of the model's published tables.
        beams: The width of a beam search; by default that of the model's published tables.
        meteor: Score METEOR too, which runs in a Java process of about 1.5 GB.
        blind_control: Also score the same boxes with the commonest training caption of their predicted class.
        examples: How many captions to print at the end, beside a reference each.
        boxes: Caption these in place of the detector's: the true boxes, or those of a file.
        cut: `predict` leaves out boxes under this objectness; by default the best on the validation scans.
        decoding: How captions are written; by default in the model's own way.
        cross_entropy: Also report the references' cross-entropy, which varies far less than CIDEr does.
    """

    def __init__(
        self,
        protocol: Protocol | None = None,
        beams: int | None = None,
        meteor: bool = True,
        blind_control: bool = False,
        examples: int = 0,
        boxes: Literal["truth"] | Path | None = None,
        cut: float | None = None,
        decoding: DecodingName | None = None,
        cross_entropy: bool = False,
    ) -> None:
        self.cross_entropy = cross_entropy
        self.protocol, self.beams, self.examples = protocol, beams, examples
        require_positive(self, "beams")
        self.meteor, self.blind_control, self.boxes = meteor, blind_control, boxes
        self.cut, self.decoding = cut, decoding
        Method().asked(beams, decoding)
        if cut is not None:
            require_shares(self, "cut")
        self.process: Meteor | None = None
        self.evaluators: dict[bool, Evaluator] = {}  # by whether it scores captions
        self.results: dict[str, Any] = {}  # of the latest validation
        self.evidence: Sequence[ObjectEvidence] = ()
        self.report: Report | None = None  # the same, on the first process

    def score_names(self, captions: bool) -> list[str]:
        """The scores of a validation with or without captions."""
        names = [*DETECTOR_SCORES, "matched"]
        if captions:
            metrics = [name for name in METRICS if self.meteor or name != "meteor"]
            names += [*metrics, "distinct"]
            if self.protocol == "benchmark":
                names.remove("ar")
                names += [f"{name}_{kind}" for name in metrics for kind in ("precision", "recall", "f1")]
        if self._kind_of_boxes(captions) == "truth":
            names = [name for name in names if name not in DETECTOR_SCORES]
        return [f"{name}@{threshold}" for name in names for threshold in THRESHOLDS]

    def check_score(self, name: str, captions: bool, setting: str) -> None:
        """Refuse a setting that names no score of such a validation."""
        if name not in (names := self.score_names(captions)):
            raise InputError(f"{setting} is {name}, but that phase's scores are {', '.join(names)}")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        boxes = self.boxes or ("truth" if self.module.network.needs_boxes else None)
        self.given = (
            GivenBoxes(boxes, self.data, "predict" if stage == "predict" else "val") if boxes else None
        )
        if boxes and not (self.module.vocabulary if stage == "fit" else self.module.can_caption):
            raise InputError(
                "evaluation.boxes asks for captions of given boxes, but the model has no caption head"
            )

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self.given and (trainer.predicting or self.captions):
            batch.given = [self.given[name] for name in batch.scene_ids]

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, fitting, self.results = self.module, trainer.state.fn == "fit", {}
        self.captions = self.trainer.schedule.phase.reads_captions if fitting else module.can_caption
        if self.captions and self.meteor and self.process is None and trainer.is_global_zero:
            self.process = Meteor()
        if self.captions not in self.evaluators:
            references = self.data.references("val") if self.captions else {}
            self.evaluators[self.captions] = Evaluator(
                references, self.protocol or module.protocol, self.process, classes=module.classes
            )
        self.blind = self._commonest_captions() if self.blind_control and self.captions else {}
        self.scenes: list[tuple[str, int, SceneResult]] = []  # who captioned it, and its evaluation seed
        self.surprises: list[likelihood.Surprise] = []
        self.judged: list[JudgedBoxes] = []  # the detector's own boxes, for the cut

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        located, proposals = outputs
        match, objects = self.evaluators[self.captions].match, self.data.objects
        results = [
            match(name, scene, objects(name)) for name, scene in zip(batch.scene_ids, proposals, strict=True)
        ]
        if not batch.given:
            self.judged += map(judge_boxes, proposals, map(objects, batch.scene_ids))
        with trainer.precision_plugin.forward_context():
            captions = self.module.predictor.caption(
                located, [result.needed for result in results], self.beams, self.decoding
            )
            if self.cross_entropy and self.captions:
                references = self.data.references("val")
                self.surprises += likelihood.reference_surprises(
                    self.module.network, located, results, references
                )
        for result, texts, scene, draw in zip(results, captions, proposals, batch.draws, strict=True):
            self.scenes.append(
                (MODEL, draw, result.with_captions(dict(zip(result.needed, texts, strict=True))))
            )
            if self.blind:
                labels = scene.class_prob.argmax(-1).tolist()
                guesses = {proposal: self.blind.get(labels[proposal], "") for proposal in result.needed}
                self.scenes.append((BLIND, draw, result.with_captions(guesses)))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scenes, self.scenes = self.gather(self.scenes), []
        if trainer.sanity_checking or not scenes:
            return
        if judged := self.gather(self.judged):
            self.module.cut = detection_cut(judged)
        self.results = trainer.strategy.broadcast(self._score(scenes) if trainer.is_global_zero else {})
        if self.cross_entropy and self.captions:
            name = f"cross_entropy@{likelihood.THRESHOLD}"
            self.results[name] = likelihood.cross_entropy(self.gather(self.surprises))
        prefix = "test" if trainer.testing else "val"
        scores = {
            f"{prefix}/{name}": float(score)
            for name, score in self.results.items()
            if "@" in name and score is not None
        }
        self.module.log_dict(scores, logger=False, sync_dist=True, reduce_fx="max")  # for other callbacks
        self.log_now(scores)
        if trainer.state.fn == "fit":
            self._print_line()

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.process:
            self.process.close()
        self.process, self.evaluators = None, {}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def write_evidence(self, name: str) -> None:
        """Write the latest validation's row for each described object to `<name>.evidence.csv`."""
        path = evidence_path(self.folder / f"{name}.json")
        if self.writes and self.evidence:
            write_evidence(path, self.evidence)
        elif self.writes:
            path.unlink(missing_ok=True)

    def show(self, results: dict[str, Any]) -> None:
        """Print a table of the results, and the examples."""
        if "protocol" in results:
            rows = {MODEL: results} | (
                {BLIND: results["blind_control"]} if "blind_control" in results else {}
            )
            boxes = {"truth": ", true boxes", "file": ", given boxes"}.get(results.get("boxes", ""), "")
            print_scores(rows, f"{results['scenes']} validation scans, {results['protocol']} protocol{boxes}")
            self._print_examples()

    def _print_line(self) -> None:
        schedule = self.trainer.schedule
        names = [f"{name}@0.5" for name in ("cider", "bleu4", "meteor", "rouge")] + ["map@0.25", "map@0.5"]
        scores = (f"{name} {self.results[name]:.2f}" for name in names if self.results.get(name) is not None)
        where = f"{schedule.progress.phase}, epoch {schedule.progress.epoch + 1} of {schedule.phase.epochs}"
        self.module.print(f"{where}: {', '.join(scores)}")

    def _score(self, scenes: list[tuple[str, int, SceneResult]]) -> dict[str, Any]:
        grouped: dict[str, dict[int, list[SceneResult]]] = defaultdict(lambda: defaultdict(list))
        for author, draw, result in scenes:
            grouped[author][draw].append(result)
        reports = {
            author: [self._report(draws[draw]) for draw in sorted(draws)] for author, draws in grouped.items()
        }
        self.report = reports[MODEL][0]
        summary = summarise_seeds(reports[MODEL])
        self.evidence = summary.evidence
        self.write_evidence("latest" if self.trainer.state.fn == "fit" else "results")
        if self.meteor:
            for cause in set(summary.missing.values()):
                rank_zero_info(f"A score is missing: {cause}")
        results = summary.to_json() | {"scenes": len({result.scene_id for _, _, result in scenes})}
        if self.captions:
            results |= self.module.method.asked(self.beams, self.decoding).to_json()
        results["boxes"] = self._kind_of_boxes(self.captions)
        if self.given and self.given.unknown_labels:
            results["unknown_labels"] = self.given.unknown_labels
        return results | ({"blind_control": summarise_seeds(reports[BLIND]).scores} if self.blind else {})

    def _kind_of_boxes(self, captions: bool) -> str:
        """A phase without captions is judged by the detector's own boxes."""
        return self.given.kind if self.given and captions else "detected"

    def _report(self, scenes: list[SceneResult]) -> Report:
        """The true boxes would find themselves, so they get no precision and recall."""
        report = self.evaluators[self.captions].score(scenes, self.captions)
        if self._kind_of_boxes(self.captions) != "truth":
            return report
        scores = {
            name: one for name, one in report.scores.items() if name.split("@")[0] not in DETECTOR_SCORES
        }
        return replace(report, scores=scores, class_ap={}, size_ap={})

    def _commonest_captions(self) -> dict[int, str]:
        data, counts = self.data, defaultdict[int, Counter[tuple[str, ...]]](Counter)
        for (scene_id, object_id), captions in data.references("train").items():
            objects = data.objects(scene_id)
            counts[int(objects.label[objects.object_id == object_id][0])].update(captions)
        return {label: " ".join(count.most_common(1)[0][0]) for label, count in counts.items()}

    def _print_examples(self) -> None:
        rows = (
            [row for row in self.report.per_object if row["caption"] and row["threshold"] == 0.5]
            if self.report
            else []
        )
        for row in rows[:: max(len(rows) // max(self.examples, 1), 1)][: self.examples]:
            reference = " ".join(self.data.references("val")[row["scene_id"], row["object_id"]][0])
            heading = Text(f"{row['scene_id']}, object {row['object_id']}", "bold")
            Console().print(
                heading + Text(f"\n  model:     {row['caption']}\n  reference: {reference}", "not bold")
            )
