"""Weights mean what they meant, in whatever model they are loaded into."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from tests.data.folders import write_generated_folder
from tests.tiny import (
    NETWORKS,
    fit,
    fit_args,
    refused,
    results,
    run,
    tiny_arguments,
    tiny_module,
    weights,
)
from tests.training.extras import Level, WithHeads, WithSettings

import densecap3d
from densecap3d.checkpoints.settings import to_plain
from densecap3d.models.votenet import VoteNet
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.dotted import flatten
from densecap3d.text.vocabulary import UNK, Vocabulary
from densecap3d.training import BiCAModule
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule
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


def test_other_classes_get_new_class_layers_even_if_they_are_as_many(caplog):
    checkpoint, module = trained(tiny_module("bica-fast")), tiny_module("bica-fast")
    start(module, WORDS, CLASSES[::-1], checkpoint)
    new = {
        name
        for name, value in checkpoint.weights().items()
        if not torch.equal(module.state_dict()[name], value)
    }
    assert {name.removeprefix("network.").rpartition(".")[0] for name in new} == {
        "detector.class_head.output",
        "detector.token_head.output",
        "detector.fitter.head.2",
        "prompter.objects.mlp.linears.0",
        "prompter.boxes.encoder.mlp.0",
    }
    assert "New: the layers that read or write classes" in caplog.text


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
