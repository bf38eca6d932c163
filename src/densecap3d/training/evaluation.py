"""The callback that scores validation scans and writes `results.json`."""

from collections import Counter, defaultdict
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from rich.console import Console
from rich.text import Text

from densecap3d.formats.results import write_results
from densecap3d.metrics import Evaluator, Protocol, Report, SceneResult, summarise_seeds
from densecap3d.metrics.meteor import Meteor
from densecap3d.structures.batch import Batch
from densecap3d.structures.errors import require_positive
from densecap3d.training.callback import RunCallback
from densecap3d.training.checkpoints import to_plain
from densecap3d.training.module import run_seed
from densecap3d.viz.tables import print_scores

MODEL, BLIND = "model", "blind control"


class Evaluation(RunCallback):
    """Scores captions and boxes at IoU 0.25 and 0.5 in one pass, captioning only the proposals that count.

    Args:
        protocol: By default that of the model's published tables.
        beams: The beam width; by default that of the model's published tables.
        meteor: Score METEOR too, which runs in a Java process of about 1.5 GB.
        blind_control: Also score the same boxes with the commonest training caption of their predicted class.
        examples: How many captions to print at the end, beside a reference each.
    """

    def __init__(
        self,
        protocol: Protocol | None = None,
        beams: int | None = None,
        meteor: bool = True,
        blind_control: bool = False,
        examples: int = 0,
    ) -> None:
        self.protocol, self.beams, self.examples = protocol, beams, examples
        require_positive(self, "beams")
        self.wants_meteor, self.blind_control = meteor, blind_control
        self.meteor: Meteor | None = None
        self.evaluators: dict[bool, Evaluator] = {}  # by whether it scores captions
        self.results: dict[str, Any] = {}
        self.report: Report | None = None  # the latest, on the first process

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = self.module
        self.captions = module.can_caption and module.phase != "detect"
        if self.captions and self.wants_meteor and self.meteor is None and trainer.is_global_zero:
            self.meteor = Meteor()
        if self.captions not in self.evaluators:
            references = module.data.references("val") if self.captions else {}
            self.evaluators[self.captions] = Evaluator(
                references, self.protocol or module.protocol, self.meteor
            )
        self.blind = (
            self._commonest_captions() if self.blind_control and self.captions and module.phase else {}
        )
        self.scenes: list[tuple[str, int, SceneResult]] = []  # who captioned it, and its evaluation seed

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        found, proposals = outputs
        match, objects = self.evaluators[self.captions].match, self.module.data.objects
        results = [
            match(name, scene, objects(name)) for name, scene in zip(batch.scene_ids, proposals, strict=True)
        ]
        with trainer.precision_plugin.forward_context():
            captions = self.module.caption(found, [result.needed for result in results], self.beams)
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
        self.results = trainer.strategy.broadcast(self._score(scenes) if trainer.is_global_zero else {})
        prefix = "test" if trainer.testing else "val"
        scores = {
            f"{prefix}/{name}": float(score)
            for name, score in self.results.items()
            if "@" in name and score is not None
        }
        self.module.log_dict(scores, logger=False, sync_dist=True, reduce_fx="max")  # for other callbacks
        self.log_now(scores)
        if trainer.state.fn != "fit":
            self.conclude(self.results | {"checkpoint": self.module.origin})

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.meteor:
            self.meteor.close()
        self.meteor, self.evaluators, self.results = None, {}, {}

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def take_results(self) -> dict[str, Any]:
        """The results of the validation since the last call, if there was one."""
        results, self.results = self.results, {}
        return results

    def conclude(self, results: dict[str, Any]) -> None:
        """Print the results, and write them with all that it takes to get them again."""
        module, path = self.module, self.folder / "results.json"
        if not self.writes:
            return
        data = {"fingerprint": module.data.fingerprint, "tokens": module.data.tokens}
        config = module.run_config | {"model": {"name": type(module).__name__} | to_plain(module.hparams)}
        record = {"seed": run_seed(), "precision": self.trainer.precision, "data": data, "config": config}
        write_results(path, results | record)
        if "protocol" in results:
            rows = {MODEL: results} | (
                {BLIND: results["blind_control"]} if "blind_control" in results else {}
            )
            print_scores(rows, f"{results['scenes']} validation scans, {results['protocol']} protocol")
            self._print_examples()
        rank_zero_info(f"Results are in {path}")

    def _score(self, scenes: list[tuple[str, int, SceneResult]]) -> dict[str, Any]:
        grouped: dict[str, dict[int, list[SceneResult]]] = defaultdict(lambda: defaultdict(list))
        for author, draw, result in scenes:
            grouped[author][draw].append(result)
        score = self.evaluators[self.captions].score
        reports = {
            author: [score(draws[draw], self.captions) for draw in sorted(draws)]
            for author, draws in grouped.items()
        }
        self.report = reports[MODEL][0]
        summary = summarise_seeds(reports[MODEL])
        if self.wants_meteor:
            for cause in set(summary.missing.values()):
                rank_zero_info(f"A score is missing: {cause}")
        results = summary.to_json() | {"scenes": len({result.scene_id for _, _, result in scenes})}
        if self.captions:
            results["beams"] = self.module.beam_width(self.beams)
        return results | ({"blind_control": summarise_seeds(reports[BLIND]).scores} if self.blind else {})

    def _commonest_captions(self) -> dict[int, str]:
        data, counts = self.module.data, defaultdict[int, Counter[tuple[str, ...]]](Counter)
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
            reference = " ".join(self.module.data.references("val")[row["scene_id"], row["object_id"]][0])
            heading = Text(f"{row['scene_id']}, object {row['object_id']}", "bold")
            Console().print(
                heading + Text(f"\n  model:     {row['caption']}\n  reference: {reference}", "not bold")
            )
