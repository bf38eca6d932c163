"""The LightningModule that joins a network to its objectives."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from densecap3d.checkpoints.format import KEY, Checkpoint, ModelInfo
from densecap3d.checkpoints.rebuild import MODULES, defined_in
from densecap3d.checkpoints.settings import to_plain
from densecap3d.checkpoints.transfer import check_same_network
from densecap3d.losses.captions import likelihood_loss
from densecap3d.metrics import Protocol
from densecap3d.models.captioner import Captioner
from densecap3d.models.network import Architecture, Network
from densecap3d.models.parts import Backbone, Detector, Parts
from densecap3d.objectives import DetectionLoss, Objective, Outputs, Targets, Terms
from densecap3d.prediction.decoding import SAMPLES, DecodingName, Method
from densecap3d.prediction.predictor import Predictor
from densecap3d.structures.batch import Batch
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError, require_positive
from densecap3d.structures.inputs import Features, Inputs
from densecap3d.text.vocabulary import Vocabulary
from densecap3d.training import weights

if TYPE_CHECKING:
    from densecap3d.training.trainer import CaptionTrainer


class Losses(NamedTuple):
    """The outcome of a step's objectives."""

    total: Tensor  # the weighted sum
    terms: Terms


class CaptioningModule(LightningModule):
    """A network with its objectives. The network is built once the classes and the words are known.

    A part is handed in as its class, or as a `functools.partial` with its arguments.

    Args:
        features: The input channels. By default those of `init_from`, or else colour, normal and height.
        points: How many points are sampled from a scan.
        init_from: A checkpoint, or the name of published weights, whose parts a new run starts from.
        init_captions: Take its caption parts too, and not only its detector.
        backbone: Takes the place of the model's own.
        detector: The same.
        captioner: The same.
        detection_loss: The loss of that detector.
        objectives: More objectives by name, for phases to list.
        decoding: How it writes captions unless asked otherwise; by default as in its published tables.
        samples: How many captions of an object the decoding `consensus` draws.
    """

    protocol: ClassVar[Protocol] = "vote2cap"
    """How the model's published tables were scored."""
    beams: ClassVar[int] = 1
    """The beam width of its published tables."""
    free: ClassVar[tuple[str, ...]] = ()
    """Patterns of a subclass's own arguments that may change under trained weights."""
    data_files: ClassVar[tuple[str, ...]] = ()
    """Arguments, kept out of the hyperparameters, that name a file to train on. A run records its digest."""
    config: Architecture | None = None
    """The network's settings. A subclass sets them, or overrides `build_network`."""

    network: Network[Any]
    trainer: "CaptionTrainer"  # type: ignore[override]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        MODULES[defined_in(cls), cls.__name__] = cls

    def __init__(
        self,
        features: Features | None = None,
        points: int = 40_000,
        init_from: Path | None = None,
        init_captions: bool = True,
        backbone: Callable[[int], Backbone] | None = None,
        detector: Callable[[Backbone, Sequence[str]], Detector] | None = None,
        captioner: Callable[[int, int], Captioner] | None = None,
        detection_loss: Callable[[], DetectionLoss] | None = None,
        objectives: dict[str, Callable[[Network], Objective]] | None = None,
        decoding: DecodingName | None = None,
        samples: int = SAMPLES,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["init_from", "init_captions"], logger=False)
        self.features, self.points = features, points
        require_positive(self, "points")
        if init_from is None and not init_captions:
            raise InputError("model.init_captions is not used without model.init_from")
        self.init_from, self.init_captions = init_from, init_captions
        self.parts, self.objective_classes = Parts(backbone, detector, captioner), objectives or {}
        self.detection_loss = detection_loss() if detection_loss else None
        self.method = Method(decoding, self.beams, samples)
        self.objectives = nn.ModuleDict()
        self.classes: tuple[str, ...] = CLASSES
        self.vocabulary: Vocabulary | None = None
        self.has_weights = False  # loaded or trained ones
        self.can_caption = False
        self.generated = False  # whether they have seen only generated rooms
        self.cut: float | None = None  # the objectness cut that their latest validation chose
        self.origin: dict[str, Any] = {}  # the checkpoint that they were loaded from, and how it was chosen
        self.provenance: dict[str, Any] = {}  # what made them
        self.untrained: list[str] = []  # the detector's layers that a new run has no trained weights for

    # What a subclass may override.

    def build_network(self, channels: int, words: int) -> Network[Any]:
        """The network for these channels and words, and `self.classes`; its detector alone for 0 words."""
        if self.config is None:
            raise InputError(f"{type(self).__name__} has no network: name a model with --config or --model")
        return self.config.build(channels, words, self.classes, self.parts)

    def detect(self, batch: Batch, for_loss: bool) -> Any:
        """What the network finds in a training batch."""
        return self.network(batch.points, batch.groups, for_loss=for_loss)

    def detection_losses(self, found: Any, batch: Batch) -> tuple[Terms, Tensor]:
        """The objective `detection`: its terms, and the (B, K) proposal matched to each box slot, or -1."""
        assert self.detection_loss is not None, "override detection_losses, or hand in a detection_loss"
        return self.detection_loss(found, batch)

    def caption_losses(self, found: Any, batch: Batch, targets: Targets) -> Terms:
        """The objective `caption`: by default the cross-entropy per token."""
        decoder = self.network.decoder
        tokens = decoder.targets(batch.caption_words, decoder.length)
        prompt = self.network.prompt(found, targets.scene, targets.proposal)
        log_probs = decoder.log_probs(prompt, tokens[:, None])[:, 0]
        return {"caption": likelihood_loss(log_probs, tokens, targets.counted)}

    def weight(self, term: str) -> float:
        """The weight of those two's terms: the field of that name in the `loss` argument, or else 1."""
        return getattr(self.hparams.get("loss"), term, 1.0)

    # Steps.

    def losses(self, batch: Batch, objectives: Sequence[str] = ("detection", "caption")) -> Losses:
        """Run the network, and the named objectives on its outputs."""
        found = self.detect(batch, for_loss="detection" in objectives)
        detection, matched = self.detection_losses(found, batch)
        proposal = matched[batch.caption_scene, batch.caption_box]
        targets = Targets(batch.caption_scene, proposal.clamp(min=0), (proposal >= 0) & batch.caption_mask)
        terms, weighted = {}, [batch.points.new_zeros(())]
        for name in objectives:
            if name in self.objectives or name not in ("detection", "caption"):
                own = self.objectives[name](Outputs(self.network, found, matched, targets), batch)
            elif name == "detection":
                own = detection
            else:
                own = self.caption_losses(found, batch, targets) if len(batch.caption_words) else {}
            for term, value in own.items():
                terms[f"{name}_{term}" if term in terms else term] = value
                if weight := self._weight(name, term):
                    weighted.append(weight * value)
        return Losses(torch.stack(weighted).sum(), terms)

    def _weight(self, objective: str, term: str) -> float:
        if objective in self.objectives:
            scale = self.weight(term) if term == "caption" else 1.0
            return scale * self.objectives[objective].weight(term)  # type: ignore[operator]
        weight = (
            self.detection_loss.weight(term) if objective == "detection" and self.detection_loss else None
        )
        return self.weight(term) if weight is None else weight

    def step_losses(self, batch: Batch, objectives: Sequence[str]) -> Losses:
        """`losses` with the fewest kernel launches. This is what `Compilation` replays."""
        with self.network.forward_pass(self.device):
            return self.losses(batch, objectives)

    def training_step(self, batch: Batch, index: int) -> dict[str, Any]:
        loss, terms = self.step_losses(batch, self.trainer.schedule.objectives)
        if not loss.requires_grad:  # nothing to learn from, but other processes wait for this one's gradient
            loss = loss + 0 * next(value for value in self.parameters() if value.requires_grad).sum()
        return {
            "loss": loss,
            "terms": {name: term.detach() for name, term in {"loss": loss, **terms}.items()},
        }

    def validation_step(self, batch: Batch, index: int) -> Any:
        return self.predictor.propose(batch.points, batch.groups, batch.given)

    test_step = validation_step

    def predict_step(self, batch: Batch, index: int) -> list[Proposals]:
        beams, decoding = self.trainer.evaluation.beams, self.trainer.evaluation.decoding
        return self.predictor.describe_points(batch.points, beams, batch.groups, batch.given, decoding)

    def configure_optimizers(self) -> Any:
        """Called at the start of each phase. An override may return any optimiser and scheduler."""
        return self.trainer.schedule.make_optimizer()

    # The network and its checkpoints.

    @property
    def phase(self) -> str | None:
        """The name of the phase that is training."""
        return self.trainer.schedule.entered

    @property
    def predictor(self) -> Predictor:
        """The network, ready to box and caption points."""
        inputs = Inputs(self.points, self.features or Features(), self.network.grouping)
        return Predictor(self.network, inputs, self.classes, self.can_caption, self.method, self.generated)

    def build(self, vocabulary: Vocabulary | None, exported: Mapping[str, str] | None = None) -> Self:
        """Make the network anew; without a vocabulary, its detector alone. See `Captioner.setup`."""
        if self.config is None and self.parts != Parts():
            raise InputError(f"{type(self).__name__} builds its own network, and takes no parts")
        self.features = self.features or Features()
        self.vocabulary, self.can_caption = vocabulary, False
        self.network = self.build_network(self.features.channels, len(vocabulary or ()))
        if vocabulary:
            self.network.decoder.setup(vocabulary, exported)
        self.network.to(self.device)
        return self

    def info(self) -> ModelInfo:
        """What a checkpoint of the present weights says about them."""
        return weights.describe(self, custom=type(self).build_network is not CaptioningModule.build_network)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, *, whole: bool = True, **settings: Any) -> Self:
        """The module that a checkpoint holds; unless `whole`, only the trained parts of its network."""
        module = weights.construct(None if cls is CaptioningModule else cls, checkpoint, settings)
        weights.restore(module, checkpoint, whole=whole)
        return module

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Path | str, map_location: Any = "cpu", **settings: Any
    ) -> Self:
        """The module in a checkpoint file, on that device. `settings` replace the saved ones."""
        settings.pop("weights_only", None)  # it always is
        return cls.from_checkpoint(Checkpoint.read(Path(checkpoint_path)), **settings).to(
            map_location or "cpu"
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for key in (self.CHECKPOINT_HYPER_PARAMS_KEY, self.CHECKPOINT_HYPER_PARAMS_NAME):
            checkpoint.pop(key, None)
        resumable = "optimizer_states" in checkpoint
        checkpoint[KEY] = to_plain(self.info()) | self.trainer.record.for_checkpoint(resumable)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint.of(checkpoint, Path(self.trainer.ckpt_path or ""))
        check_same_network(self.info(), saved)
        if self.trainer.state.fn != "fit":
            checkpoint["state_dict"] = (
                self.state_dict()
            )  # the trainer has restored the parts that were trained
