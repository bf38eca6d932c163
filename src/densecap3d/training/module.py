"""The LightningModule that every model builds on."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from densecap3d import ops
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.losses.captions import likelihood_loss
from densecap3d.metrics import Protocol
from densecap3d.models.network import Found, Network
from densecap3d.models.search import search
from densecap3d.structures.batch import Batch, Groups
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError, require_positive
from densecap3d.structures.inputs import Features, Inputs
from densecap3d.text.vocabulary import Vocabulary
from densecap3d.training.checkpoints import (
    KEY,
    AtomicCheckpointIO,
    Checkpoint,
    ModelInfo,
    from_plain,
    load_weights,
    to_plain,
)
from densecap3d.training.muon import Muon, hidden_matrices

Terms = dict[str, Tensor]


class Targets(NamedTuple):
    """The proposal that answers for each of a batch's C captions."""

    scene: Tensor
    proposal: Tensor
    counted: Tensor  # false where the caption's box got no proposal


def run_seed() -> int:
    """The seed of `seed_everything`, from which every random draw follows."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


class CaptioningModule(LightningModule, ABC):
    """A network with its losses. The network is built once the vocabulary is known.

    Args:
        features: The input channels. By default those of `init_from`, or else colour, normal and height.
        points: How many points are sampled from a scan.
        init_from: A checkpoint whose weights, and vocabulary if it can caption, a new run starts from.
        init_captions: Take its caption parts too. Turn this off to start from another model's detector.
    """

    models: ClassVar[dict[str, type["CaptioningModule"]]] = {}
    protocol: ClassVar[Protocol] = "vote2cap"
    """How the model's published tables were scored."""
    beams: ClassVar[int] = 1
    """The beam width of its published tables."""

    network: Network[Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.models[cls.__name__] = cls

    def __init__(
        self,
        features: Features | None = None,
        points: int = 40_000,
        init_from: Path | None = None,
        init_captions: bool = True,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["init_from", "init_captions"], logger=False)
        self.features, self.points = features, points
        require_positive(self, "points")
        self.init_from, self.init_captions = init_from, init_captions
        self.initial: Checkpoint | None = None  # `init_from`, once it is read
        self.vocabulary: Vocabulary | None = None
        self.has_weights = False  # loaded or trained ones
        self.can_caption = False
        self.origin: dict[str, Any] = {}  # how the present weights were chosen
        self.run_config: dict[str, Any] = {}  # the other sections of the config, for checkpoints
        # The callbacks set these.
        self.phases: Sequence[str] = ()
        self.phase: str | None = None
        self.optimizer_name = "adam"
        self.self_critical_loss: Callable[[CaptioningModule, Batch], Terms] | None = None

    # What a model defines.

    @abstractmethod
    def build_network(self, channels: int, words: int) -> Network[Any]:
        """The network for this many input channels and words; its detector alone for 0 words."""

    @abstractmethod
    def detection_losses(self, found: Any, batch: Batch) -> tuple[Terms, Tensor]:
        """The unweighted detection terms, and the (B, K) proposal of each box slot, -1 for none."""

    def caption_losses(self, found: Any, batch: Batch, targets: Targets) -> Terms:
        """The unweighted terms of the MLE phase: by default `caption`, the cross-entropy per token."""
        decoder = self.network.decoder
        tokens = decoder.targets(batch.caption_words, decoder.length)
        log_probs = decoder.log_probs(self.network.prompt(found, *targets[:2]), tokens[:, None])[:, 0]
        return {"caption": likelihood_loss(log_probs, tokens, targets.counted)}

    def weight(self, term: str) -> float:
        """The weight of a term in the total: the field of that name in the `loss` argument, or else 1."""
        return getattr(self.hparams["loss"], term) if "loss" in self.hparams else 1.0

    # Building and restoring.

    @property
    def inputs(self) -> Inputs:
        """What the network needs from the data."""
        return Inputs(self.points, self.features or Features(), self.network.grouping)

    def build(self, vocabulary: Vocabulary | None) -> Self:
        """Make the network anew; without a vocabulary, its detector alone."""
        self.features = self.hparams["features"] = self.features or Features()
        self.vocabulary, self.can_caption = vocabulary, False
        self.network = self.build_network(self.features.channels, len(vocabulary or ())).to(self.device)
        return self

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "CaptioningModule":
        """The trained parts of the model that a checkpoint holds. Its class must be imported already."""
        if (kind := cls.models.get(name := str(checkpoint.info.model))) is None:
            raise InputError(f"{checkpoint.path} holds a {name}: import the module that defines it first")
        try:
            module = from_plain(kind, checkpoint.info.settings)
        except (TypeError, KeyError, ValueError) as error:
            raise InputError(
                f"{checkpoint.path} has settings that {kind.__name__} does not take: {error}"
            ) from None
        module.restore(checkpoint)
        return module

    def restore(
        self, checkpoint: Checkpoint, *, captions: bool = True, vocabulary: Vocabulary | None = None
    ) -> None:
        """Load a checkpoint's trained parts. If that is just its detector, `vocabulary` shapes the rest."""
        info = checkpoint.info
        self.adopt(checkpoint)
        if captions and info.captions:
            self.build(Vocabulary(info.vocabulary or ()))
            load_weights(self.network, checkpoint.weights, checkpoint.path)
        else:
            self.build(vocabulary)
            load_weights(self.network.detector, checkpoint.weights, checkpoint.path, "detector.")
        self.has_weights, self.can_caption = True, captions and info.captions
        self.origin = {"file": str(checkpoint.path)} | info.origin

    def info(self) -> ModelInfo:
        """What a checkpoint of the present weights says about them."""
        words = list(self.vocabulary.words) if self.vocabulary else None
        settings = to_plain(self.hparams)
        return ModelInfo(type(self).__name__, settings, words, self.can_caption, self.origin, self.run_config)

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Take over a checkpoint's input features, or refuse it if the model or they differ."""
        if checkpoint.info.model != type(self).__name__:
            raise InputError(
                f"{checkpoint.path} holds a {checkpoint.info.model}, not a {type(self).__name__}"
            )
        saved = Features(**checkpoint.info.settings["features"])
        if self.features not in (None, saved):
            raise InputError(
                f"{checkpoint.path} was trained on {saved}, but the model is set to {self.features}"
            )
        self.features = saved

    # Lightning's hooks.

    @property
    def data(self) -> ScanDataModule:
        """The trainer's data."""
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        strategy = self.trainer.strategy
        strategy.checkpoint_io = AtomicCheckpointIO()
        if isinstance(strategy, DDPStrategy):  # a phase, or one rank's batch, leaves parts unused
            strategy._ddp_kwargs["find_unused_parameters"] = True
        if stage == "fit":
            self._set_up_fit()
            return
        self.phase = None
        if initial := self._read_initial():
            self.restore(initial)
        if self.has_weights:
            self._open_for_evaluation()

    def open_data(self, data: ScanDataModule, phases: Sequence[str]) -> bool:
        """Check and cache what these phases train on. Returns whether that includes captions."""
        if initial := self._read_initial():
            self.adopt(initial)
        if not hasattr(self, "network"):
            self.build(None)  # the detector says what input it needs
        captions = any(phase != "detect" for phase in phases)
        splits: Any = "train", "val"
        data.open(self.inputs, splits, undescribed="detect" in phases, described=captions, seed=run_seed())
        return captions

    def _set_up_fit(self) -> None:
        if not self.phases:
            raise InputError("fit needs the callbacks that densecap3d.training.trainer.make_trainer adds")
        vocabulary = self.data.vocabulary if self.open_data(self.data, self.phases) else None
        torch.manual_seed(run_seed())
        if initial := self._read_initial():
            self.restore(initial, captions=self.init_captions, vocabulary=vocabulary)
        elif not self.has_weights:
            self.build(vocabulary)
        elif vocabulary and not self.vocabulary:  # a trained detector gets its caption parts
            detector = self.network.detector
            self.build(vocabulary).network.detector = detector
        self.network.requires_grad_(True)  # DDP follows only what needs a gradient when it starts
        self.has_weights = True

    def _read_initial(self) -> Checkpoint | None:
        """The checkpoint to start from, for as long as the model has no weights of its own."""
        if self.has_weights:
            self.initial = None
        elif self.initial is None and self.init_from is not None:
            self.initial = Checkpoint.read(Path(self.init_from))
        return self.initial

    def _open_for_evaluation(self) -> None:
        predicting = self.trainer.state.fn == "predict"
        described = self.can_caption and not predicting
        splits: Any = ["predict" if predicting else "val"]
        self.data.open(self.inputs, splits, undescribed=not described, described=described, seed=run_seed())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for key in (self.CHECKPOINT_HYPER_PARAMS_KEY, self.CHECKPOINT_HYPER_PARAMS_NAME):
            checkpoint.pop(key, None)
        checkpoint[KEY] = to_plain(self.info())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint.of(checkpoint, Path(self.trainer.ckpt_path or ""))
        if self.trainer.state.fn != "fit":
            self.restore(saved)
            checkpoint["state_dict"] = self.state_dict()  # without the parts that were never trained
            self._open_for_evaluation()
            return
        self.adopt(saved)
        words = saved.info.vocabulary
        anew = "start a new run from its weights with --model.init_from"
        if "optimizer_states" not in checkpoint:
            raise InputError(f"{saved.path} cannot resume a run: use that run's last.ckpt, or {anew}")
        groups = checkpoint["optimizer_states"][0]["param_groups"]
        if ("muon" if any("orthogonal" in group for group in groups) else "adam") != self.optimizer_name:
            raise InputError(f"{saved.path} is from another optimiser: to use {self.optimizer_name}, {anew}")
        if self.vocabulary and not words:
            raise InputError(f"{saved.path} is from a run without caption phases: to add them, {anew}")
        checkpoint["callbacks"].pop("Timer", None)  # `max_time` limits each sitting, not their sum
        self.build(Vocabulary(words) if words else None).can_caption = saved.info.captions
        load_weights(self.network, saved.weights, saved.path)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """One optimiser, with groups by part of the network. The schedule sets their rates and decay."""
        groups = [
            {"params": parameters, "part": part, "decays": decays}
            for part, module in self.network.named_children()
            for decays in (True, False)  # scalar gates do not decay
            if (parameters := [value for value in module.parameters() if (value.ndim > 0) == decays])
        ]
        if self.optimizer_name == "muon":
            return Muon(groups, hidden_matrices(self.network))
        return torch.optim.Adam(groups, fused=True)

    def training_step(self, batch: Batch, index: int) -> dict[str, Any]:
        if self.phase == "scst":
            assert self.self_critical_loss, "the SCST phase needs the SelfCritical callback"
            terms = self.self_critical_loss(self, batch)
            loss = self.weight("caption") * terms["caption"]
        else:
            terms = self.losses(batch)
            loss = self.total(terms)
        if not loss.requires_grad:  # nothing to learn from, but other processes wait for this one's gradient
            loss = loss + 0 * next(value for value in self.parameters() if value.requires_grad).sum()
        return {
            "loss": loss,
            "terms": {name: term.detach() for name, term in {"loss": loss, **terms}.items()},
        }

    def validation_step(self, batch: Batch, index: int) -> Any:
        return self.propose(batch.points, batch.groups)

    test_step = validation_step

    def predict_step(self, batch: Batch, index: int) -> list[Proposals]:
        return self.describe_points(batch.points, groups=batch.groups)

    # Losses.

    def losses(self, batch: Batch) -> Terms:
        """The unweighted terms of detection and, if the batch has captions, of MLE."""
        found = self.network.detect(batch.points, batch.groups, for_loss=True)
        terms, proposals = self.detection_losses(found, batch)
        if len(batch.caption_words):
            terms |= self.caption_losses(found, batch, self.targets(proposals, batch))
        return terms

    def total(self, terms: Terms) -> Tensor:
        """The weighted sum of the terms."""
        return torch.stack([self.weight(name) * term for name, term in terms.items()]).sum()

    @staticmethod
    def targets(proposals: Tensor, batch: Batch) -> Targets:
        """Follow each caption through its box to the (B, K) proposal of that box."""
        proposal = proposals[batch.caption_scene, batch.caption_box]
        return Targets(batch.caption_scene, proposal.clamp(min=0), proposal >= 0)

    # Prediction.

    def beam_width(self, asked: int | None) -> int:
        """The width that was asked for, or else the model's own."""
        if asked is not None and asked < 1:
            raise InputError(f"the beam size must be 1 or more, not {asked}")
        return asked or self.beams

    def propose(self, points: Tensor, groups: Groups | None = None) -> tuple[Found, list[Proposals]]:
        """Detect and suppress, without captions."""
        found = self.network.detect(points, groups)
        boxes = found.detections
        fields = boxes.center, boxes.size, boxes.objectness, boxes.class_prob, boxes.query_xyz
        columns = [values.cpu() for values in (*fields, *ops.suppress(boxes, points[..., :3]))]
        return found, [Proposals(*scene) for scene in zip(*columns, strict=True)]

    def caption(
        self, found: Found, chosen: Sequence[Sequence[int]], beams: int | None = None
    ) -> list[list[str]]:
        """Captions for the chosen proposals of each scene."""
        beams = self.beam_width(beams)
        pairs = [(scene, proposal) for scene, proposals in enumerate(chosen) for proposal in proposals]
        if not pairs:
            return [[] for _ in chosen]
        assert self.vocabulary
        prompt = self.network.prompt(found, *torch.tensor(pairs, device=self.device).T)
        tokens = search(self.network.decoder, prompt, beams)[:, 0]
        sentences = map(self.vocabulary.decode, tokens.tolist())
        return [list(islice(sentences, len(proposals))) for proposals in chosen]

    def describe_points(
        self, points: Tensor, beams: int | None = None, groups: Groups | None = None
    ) -> list[Proposals]:
        """Each scene's proposals, with captions for the kept ones if the model can caption."""
        found, scenes = self.propose(points, groups)
        if not self.can_caption:
            return scenes
        captions = self.caption(found, [scene.kept.nonzero()[:, 0].tolist() for scene in scenes], beams)
        return [replace(scene, captions=texts) for scene, texts in zip(scenes, captions, strict=True)]
