"""Scans and their captions, for Lightning."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from lightning import LightningDataModule

from densecap3d.data.catalog import Catalog, open_catalog
from densecap3d.data.classes import parse_classes
from densecap3d.data.dataset import BatchDataset, Captions, Scans
from densecap3d.data.loading import PlanLoader, cores, default_workers
from densecap3d.data.request import ANNOTATIONS, SCANS, Request, Split
from densecap3d.data.sampling import Draw, Epoch, Plan, generator
from densecap3d.data.source import Source
from densecap3d.data.transforms import Augmentation
from densecap3d.formats.annotations import Tokens
from densecap3d.formats.scans import is_generated
from densecap3d.ops.shapes import ragged
from densecap3d.structures.errors import InputError, require_positive
from densecap3d.structures.inputs import Inputs
from densecap3d.structures.scan import ObjectKey, Objects, References, Scan
from densecap3d.text.vocabulary import SPECIALS, Tokenizer, Vocabulary


class ScanDataModule(LightningDataModule):
    """Checks and caches the data, and loads it in batches. The model calls `open` to say what it needs.

    Args:
        scans: A ScanNet root, its `scans` folder, a `scannet_data` folder of arrays, a plain folder of
            scans with JSON labels, or a JSON file of boxes without points.
        annotations: ScanNet's captions: a ScanRefer folder or file, `nr3d.csv` or `sr3d.csv`.
        cache: The folder for prepared scans, which runs and data sets can share.
        multiview: The ENet features of a model that takes them; by default `enet_feats_maxpool.hdf5` beside
            the arrays.
        tokens: "given" uses the annotations' own tokens; "utterance" splits Nr3D's and Sr3D's text as
            Vote2Cap-DETR does.
        workers: Loader processes per device; by default chosen from the cores and the accelerator.
        eval_batch_size: Scenes per process in a validation, test or prediction batch.
        eval_seeds: How many times each scene is evaluated, with other points each time.
        predict_split: The scans to predict on; by default the test scans, or the validation scans if there
            are none.
        classes: "scannet200", or the names of the classes to detect. By default the data's own: ScanRefer's
            18, or a folder's labels.
        source: A reader of your own, instead of `scans` and `annotations`.
        max_words: Learn only this many words, the commonest of the training captions. By default all.

    Example:
        >>> data = ScanDataModule("my_rooms", classes=["chair", "table", "others"])
    """

    def __init__(
        self,
        scans: Path = SCANS,
        annotations: Path | None = ANNOTATIONS,
        cache: Path = Path("cache"),
        multiview: Path | None = None,
        tokens: Tokens = "given",
        workers: int | None = None,
        eval_batch_size: int = 8,
        eval_seeds: int = 1,
        predict_split: Literal["test", "val"] | None = None,
        classes: Literal["scannet200"] | list[str] | None = None,
        source: Source | None = None,
        max_words: int | None = None,
    ) -> None:
        super().__init__()
        if min(eval_batch_size, eval_seeds) < 1 or (workers or 0) < 0:
            raise InputError(
                "data.eval_batch_size and data.eval_seeds must be at least 1, and data.workers 0"
            )
        self.scans, self.cache = Path(scans).expanduser(), Path(cache).expanduser()
        self.annotations = None if annotations is None else Path(annotations).expanduser()
        self.multiview = None if multiview is None else Path(multiview).expanduser()
        self.tokens, self.workers, self.predict_split = tokens, workers, predict_split
        self.eval_batch_size, self.eval_seeds = eval_batch_size, eval_seeds
        self.source, self.asked_classes, self._classes = source, classes, parse_classes(classes)
        self.max_words = max_words
        require_positive(self, "max_words")
        self.epoch: Epoch | None = None
        self.vocabulary = Vocabulary()
        self._request: Request | None = None
        self._loaders: dict[Split, PlanLoader] = {}

    def open(
        self,
        inputs: Inputs,
        splits: Collection[Split],
        *,
        undescribed: bool,
        described: bool = True,
        seed: int,
        classes: Sequence[str] | None = None,
    ) -> None:
        """Check the data and build its cache, or raise one `InputError` that lists all that is wrong.

        Args:
            inputs: The network's input.
            splits: The splits that will be loaded.
            undescribed: Whether scans without captions are needed too.
            described: Whether captions are needed.
            seed: Seeds the training draws. Evaluation does not depend on it.
            classes: The classes of trained weights, by which the objects are then labelled.
        """
        self._seed = seed
        request = Request(
            *(self.scans, self.annotations, self.cache, self.multiview, self.tokens, self.predict_split),
            *(inputs, frozenset(splits), described, undescribed),
            *(self.source, self._classes, None if classes is None else tuple(classes)),
        )
        if request == self._request:
            return
        self._catalog: Catalog = open_catalog(request, cores() if self.workers is None else self.workers)
        self._request, self._inputs, self._scans = request, inputs, Scans(self._catalog)
        self._objects: dict[str, Objects] = {}
        self._loaders = {}
        captions = (tokens for group in self.references("train").values() for tokens in group)
        self.vocabulary = Vocabulary.from_captions([*filter(str.strip, tokens)] for tokens in captions)
        if self.max_words:
            self.vocabulary = Vocabulary(self.vocabulary.words[: len(SPECIALS) + self.max_words])
        self.encode_with(self.vocabulary)

    def encode_with(self, tokenizer: Tokenizer, length: int = 32) -> None:
        """Have the training captions in this tokeniser's ids. With fixed shapes, they fill `length` slots."""
        self._tokenizer, self._length = tokenizer, length
        self._loaders.pop("train", None)

    def teardown(self, stage: str) -> None:
        for loader in self._loaders.values():
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")

    @property
    def loader_failure(self) -> str | None:
        """What went wrong with a loader's workers, if anything did."""
        return next((loader.failure for loader in self._loaders.values() if loader.failure), None)

    @property
    def fingerprint(self) -> str:
        """A hash of the opened splits' scans and captions that ignores where and when they were stored."""
        return self._catalog.fingerprint

    @property
    def fingerprints(self) -> dict[str, str]:
        """Such a hash of each opened split, which also ignores other splits and the network's point count."""
        return self._catalog.fingerprints

    @property
    def generated(self) -> bool:
        """Whether `synth` wrote the scans."""
        return self.source is None and is_generated(self.scans)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names that `Objects.label` indexes, once the data is open."""
        return self._catalog.classes

    @property
    def object_names(self) -> dict[ObjectKey, str]:
        """What the source calls the described validation objects, if it has names besides classes."""
        return self._catalog.object_names

    def references(self, split: Split) -> References:
        """The captions of a split, by object."""
        return self._catalog.references[split]

    def scene_ids(self, split: Split, described: bool) -> list[str]:
        """The sorted scans of an opened split: all of them, or those with captions."""
        if described:
            return sorted({scene_id for scene_id, _ in self.references(split)})
        return self._catalog.scene_ids[split]

    def scan(self, scene_id: str) -> Scan:
        """A scan as the cache holds it."""
        return self._scans[scene_id]

    def objects(self, scene_id: str) -> Objects:
        """The true boxes of a scan, in the order of a batch's slots. A test scan has none."""
        if scene_id not in self._objects:
            self._objects[scene_id] = self._scans.objects(scene_id)
        return self._objects[scene_id]

    def steps(self, epoch: Epoch) -> int:
        """How many batches each process has in an epoch."""
        return len(self._train_plan(epoch))

    def train_dataloader(self) -> PlanLoader:
        """Always the same loader, which follows `epoch`."""
        return self._loader("train", lambda: self._train_plan(self.epoch))

    def val_dataloader(self) -> PlanLoader:
        """The described validation scans, or all of them if there are none or `epoch` has no captions."""
        return self._loader(
            "val", lambda: self._eval_plan("val", self.epoch is None or self.epoch.captions != 0)
        )

    def test_dataloader(self) -> PlanLoader:
        """The validation scans again, since ScanNet's test scans have no labels."""
        return self.val_dataloader()

    def predict_dataloader(self) -> PlanLoader:
        """The test scans, or the described validation scans."""
        return self._loader("predict", lambda: self._eval_plan("predict", True))

    def _train_plan(self, epoch: Epoch | None) -> Plan:
        if epoch is None:
            raise RuntimeError(
                "assign the datamodule's `epoch` before training, as the schedule callback does"
            )
        if getattr(self.trainer, "overfit_batches", 0):  # the very same batches in every epoch
            epoch = replace(epoch, number=0, augmentation=Augmentation())
        if epoch.augmentation.crop and self._catalog.boxes:
            raise InputError(f"{self.scans} has no points to crop: turn the phase's augmentation.crop off")
        names = self.scene_ids("train", described=epoch.captions != 0)
        order = generator("order", self._seed, epoch.number).permutation(len(names))
        draws = [
            Draw(names[row], epoch.number, self._seed, epoch.augmentation, epoch.captions) for row in order
        ]
        return Plan(draws, epoch.batch_size, *self._place(), epoch.skip)

    def _eval_plan(self, split: Split, described: bool) -> Plan:
        names = self.scene_ids(split, described and bool(self.references(split)))
        draws = [Draw(name, number) for number in range(self.eval_seeds) for name in names]
        return Plan(draws, self.eval_batch_size, *self._place())

    def _place(self) -> tuple[int, int]:
        """This process's rank, and the number of processes."""
        return (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)

    def _loader(self, split: Split, plan: Callable[[], Plan]) -> PlanLoader:
        if split not in self._loaders:
            trainer, training = self.trainer, split == "train"
            device = trainer.strategy.root_device if trainer else torch.device("cpu")
            captions = Captions(self.references(split) if training else {}, self._tokenizer)
            dataset = BatchDataset(
                self._scans, self._inputs, captions, self._length if training and not ragged(device) else None
            )
            workers = (
                default_workers(device, trainer.num_devices if trainer else 1)
                if self.workers is None
                else self.workers
            )
            self._loaders[split] = PlanLoader(dataset, plan, workers, pin_memory=device.type == "cuda")
        return self._loaders[split]
