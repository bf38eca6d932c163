"""Weights mean what they meant, in whatever model they are loaded into."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from tests.data.folders import write_generated_folder
from tests.tiny import (
    NETWORKS,
    fit,
    fit_args,
    refused,
    results,
    room_data,
    run,
    tiny_arguments,
    tiny_module,
    weights,
)
from tests.training.extras import Level, WithAttention, WithHeads, WithSettings
from tests.training.watching import Watch

import densecap3d
from densecap3d.checkpoints.rebuild import MODULES
from densecap3d.checkpoints.settings import to_plain
from densecap3d.models.votenet import VoteNet
from densecap3d.structures.batch import Boxes
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.dotted import flatten
from densecap3d.text.vocabulary import UNK, Vocabulary
from densecap3d.training import BiCAModule, CaptioningModule
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule
from densecap3d.training.trainer import make_trainer
from densecap3d.training.weights import in_memory, restore, start

WORDS = Vocabulary.from_captions([["a", "red", "chair"]])
OTHER = {"sample": "tokens", "sizes": "log", "context": "knn", "position": "center", "guide": "late"}
OTHER |= {"heads": 1, "width": 24, "token_widths": [4], "encoder_radii": [1, 2]}
FREE = ("dropout", "centers", "neighbors", "caption_length", "local_tokens", "sample", "relations")


def trained(module):
    module.build(WORDS).can_caption = True
    return in_memory(module)


def changed(config, path, value):
    head, _, rest = path.partition(".")
    return replace(config, **{head: changed(getattr(config, head), rest, value) if rest else value})


@pytest.mark.parametrize("model", ["bica", "spacap3d", "vote2cap-pp"])
def test_every_setting_that_changes_what_weights_mean_is_refused(model):
    checkpoint, config = trained(source := tiny_module(model)), source.config
    for name, value in flatten(to_plain(config)).items():
        leaf = name.rpartition(".")[2]
        step = 1 if isinstance(value, int) else 0.25
        other = OTHER[leaf] if leaf in OTHER else not value if isinstance(value, bool) else value + step
        other = {"sample": "votes"}.get(leaf) if other == value else other
        module = type(source)(changed(config, name, other))
        if leaf.endswith(FREE) and (name, model) != ("local_tokens", "vote2cap-pp"):
            start(module, WORDS, CLASSES, checkpoint)
            assert module.can_caption, name
            continue
        with pytest.raises(densecap3d.InputError, match=f"--model.network.{name} "):
            start(module, WORDS, CLASSES, checkpoint)
        with pytest.raises(densecap3d.InputError):
            restore(type(source)(changed(config, name, other)), checkpoint, whole=False)


@pytest.mark.parametrize("model", ["bica", "spacap3d"])
def test_the_vocabulary_grows_and_known_words_keep_their_weights(model):
    checkpoint, module = trained(tiny_module(model)), tiny_module(model)
    start(module, Vocabulary.from_captions([["the", "the", "chair", "wall"]]), CLASSES, checkpoint)
    assert module.vocabulary.words == (*WORDS.words, "the", "wall")
    assert UNK not in module.network.decoder.tokenizer.encode(["the", "wall"])
    for name, saved in checkpoint.weights().items():
        assert torch.equal(module.state_dict()[name][: len(saved)] if saved.ndim else saved, saved), name


@pytest.mark.parametrize("model", ["bica-fast", "spacap3d", "vote2cap-pp", "boxes"])
@torch.no_grad()
def test_classes_in_another_order_give_the_same_boxes_and_captions(model):
    def outputs(module):
        points = torch.rand(1, 512, module.features.channels, generator=torch.Generator().manual_seed(0))
        label = torch.tensor([[module.classes.index(name) for name in ("chair", "door", "bed")]])
        given = Boxes(points[:, :3, :3], points[:, 3:6, :3], label, torch.ones(1, 3, dtype=torch.bool))
        found, proposal = module.eval().network.locate(points, None, given)
        prompt = module.network.prompt(found, torch.zeros(3, dtype=torch.long), proposal[0])
        words = module.network.decoder.log_probs(prompt, torch.tensor([4, 5, 6]).expand(3, 1, 3))
        boxes = found.detections
        by_name = boxes.class_prob[..., [module.classes.index(name) for name in CLASSES]]
        return boxes.center, boxes.size, boxes.objectness, by_name, words

    source, module = tiny_module(model), tiny_module(model)
    checkpoint = trained(source)
    for value in source.parameters():  # layers that start at zero would hide their rows
        value += 0.1 * torch.randn_like(value)
    start(module, WORDS, CLASSES[5:] + CLASSES[:5], checkpoint)
    torch.testing.assert_close(outputs(module), outputs(source), atol=1e-4, rtol=1e-4)
    assert module.untrained == []


def test_known_classes_keep_their_rows_and_new_ones_are_named(caplog):
    checkpoint, module = trained(tiny_module("bica")), tiny_module("bica")
    start(module, WORDS, ["door", "robot", "chair"], checkpoint)
    saved, head = (
        checkpoint.weights("network.detector.class_head.output."),
        module.network.detector.class_head.output,
    )
    kept = [CLASSES.index("door"), CLASSES.index("chair"), -1]  # the background is last
    assert torch.equal(head.weight[[0, 2, 3]], saved["weight"][kept])
    assert torch.equal(head.bias[[0, 2, 3]], saved["bias"][kept])
    assert "New: 1 of 3 classes" in caplog.text


@pytest.mark.parametrize(
    ("classes", "taught"),
    [((*CLASSES, "robot"), set()), (CLASSES[1:], {"class_head"}), (None, "all")],
)
def test_only_untrained_layers_of_the_detector_leave_its_low_rate(rooms, tmp_path, classes, taught):
    """`classes` are those of the starting weights, if there are any."""
    source = tiny_module("bica")
    source.classes = classes or CLASSES
    torch.save(trained(source).content, tmp_path / "start.ckpt")
    init_from = tmp_path / "start.ckpt" if classes else None

    def sitting(**options):
        slow = Phase(1, 5, lr=1e-2, detector_lr=1e-6)
        schedule, watch = Schedule(mle=slow, extra={"later": slow}), Watch()
        options |= {"accelerator": "cpu", "enable_progress_bar": False, "default_root_dir": tmp_path}
        make_trainer(schedule, Evaluation(meteor=False), callbacks=[watch], **options).fit(
            module := BiCAModule(**tiny_arguments("bica"), init_from=init_from),
            datamodule=room_data(rooms, tmp_path / "cache"),
            ckpt_path="last",
        )
        moved = {
            name.split(".")[0]
            for name, value in module.network.detector.named_parameters()
            if (value - watch.start[f"network.detector.{name}"]).abs().max() > 1e-4
        }
        return "all" if {"backbone", "voting", "class_head"} <= moved else moved

    assert [sitting(max_steps=1), sitting(max_steps=2), sitting()] == [taught, taught, set()]


def test_new_classes_are_refused_where_no_phase_would_teach_them(rooms, tmp_path):
    source = tiny_module("bica")
    source.classes = ("robot", "others")
    torch.save(trained(source).content, tmp_path / "start.ckpt")
    module = BiCAModule(**tiny_arguments("bica"), init_from=tmp_path / "start.ckpt")
    with pytest.raises(densecap3d.InputError, match=r"classes that are new to detector\.class_head"):
        fit(module, rooms, tmp_path, Schedule(mle=Phase(1, frozen=("detector",))))


def test_a_subclasss_own_settings_are_checked_as_ours_are():
    def module(**settings):
        return WithAttention(**settings, **tiny_arguments("bica"))

    checkpoint = trained(module(heads=4))
    restore(module(heads=4, strength=2.0), checkpoint, whole=False)
    with pytest.raises(densecap3d.InputError, match=r"set --model\.heads 4"):
        start(module(heads=1), WORDS, CLASSES, checkpoint)
    for saved in (checkpoint, in_memory(module(heads=4).build(None))):
        with pytest.raises(densecap3d.InputError, match=r"set --model\.heads 4"):
            restore(module(heads=1), saved, whole=False)


def test_a_users_class_with_the_name_of_ours_takes_only_its_own_checkpoints(monkeypatch):
    ours = trained(tiny_module("bica"))
    monkeypatch.setitem(MODULES, (__name__, "BiCAModule"), None)  # which takes the class out again
    namesake = type("BiCAModule", (BiCAModule,), {"__module__": __name__})
    theirs = trained(namesake(**tiny_arguments("bica")))
    assert type(CaptioningModule.from_checkpoint(ours)) is BiCAModule
    assert type(CaptioningModule.from_checkpoint(theirs)) is namesake
    assert (
        type(CaptioningModule.load_from_checkpoint(Path(__file__).parent / "samples/bica-v1.ckpt"))
        is BiCAModule
    )


def test_parts_are_matched_and_not_class_names(caplog):
    start(WithHeads(**tiny_arguments("bica")), WORDS, CLASSES, trained(tiny_module("bica")))
    assert "Took detector, context, prompter, decoder from" in caplog.text
    assert "New: extra, head." in caplog.text
    plus = tiny_module("bica", detector=NETWORKS["vote2cap-pp"]["detector"])
    start(plus, WORDS, CLASSES, trained(tiny_module("vote2cap-pp")))
    assert "New: context, prompter, decoder." in caplog.text
    assert not plus.can_caption
    with pytest.raises(densecap3d.InputError, match="has another detector"):
        start(
            BiCAModule(**tiny_arguments("bica"), detector=partial(VoteNet, width=16)),
            WORDS,
            CLASSES,
            trained(tiny_module("bica")),
        )


def test_a_modules_own_settings_are_rebuilt_or_refused_before_the_first_step(rooms, tmp_path):
    schedule = partial(Schedule, Phase(1, 10))
    module = WithSettings(levels=(Level(2), Level(3)), top=Level(4), **tiny_arguments("bica"))
    path = fit(module, rooms, tmp_path / "class_path", schedule()) / "checkpoints/last.ckpt"
    loaded = WithSettings.load_from_checkpoint(path)
    assert (loaded.levels, loaded.top) == ((Level(2), Level(3)), Level(4))
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    with pytest.raises(densecap3d.InputError, match="layer is a ReLU, which a checkpoint cannot rebuild"):
        fit(WithSettings(layer=torch.nn.ReLU(), **tiny_arguments("bica")), rooms, tmp_path, schedule())
    assert not list(tmp_path.glob("run-*"))


def test_a_labs_own_classes_travel_through_training_scores_and_describe(rooms, tmp_path, capsys):
    folder = tmp_path / "lab"
    write_generated_folder(rooms, folder)
    first = run(fit_args("bica-fast", rooms, tmp_path, (1, 1, 0), "bica-fast"), tmp_path)
    args = [
        arg
        for arg in fit_args("bica-fast", rooms, tmp_path, config="bica-fast")
        if "data.annotations" not in arg
    ]
    tuned = run(
        [*args, f"--data.scans={folder}", "--model.init_from", first / "checkpoints/best-mle.ckpt"], tmp_path
    )
    labels = {
        one["label"] for path in folder.glob("*.json") for one in json.loads(path.read_text())["objects"]
    }
    assert results(tuned)["data"]["classes"] == sorted(labels)
    assert results(tuned)["class_ap"]["ap@0.25"].keys() <= labels
    assert len(weights(tuned)["network.detector.class_head.output.bias"]) == len(labels) + 1
    found = densecap3d.load(tuned / "checkpoints/best-scst.ckpt").describe(
        min(folder.glob("*.ply")), min_score=0
    )
    assert {one.label for one in found} <= labels
    assert "ScanRefer's classes" in refused(
        ["predict", "--ckpt_path", tuned / "checkpoints/last.ckpt"], capsys
    )
