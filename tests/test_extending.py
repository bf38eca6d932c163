"""The examples of docs/extending.md as they are printed, and the toy model of the first release."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tests.tiny import data_args, fit_args, launch, logged, refused, results, run, weights

import densecap3d
from densecap3d.checkpoints.rebuild import MODULES

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
FILES = dict(re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
COMMANDS = {Path(line.split()[-1]).stem: shlex.split(line)[1:] for line in re.findall("```sh\n(.*)", PAGE)}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.chdir(folder)
        yield folder


def train(name, rooms, project, *more, without=()):
    """The printed command, on a tiny BiCA. The example's own config has the last word."""
    _, *configs = COMMANDS[name]
    tiny = fit_args("bica", rooms, project) if "bica.yaml" in configs else ["fit", *data_args(rooms, project)]
    return run([*(arg for arg in tiny if not arg.startswith(without)), *configs[-2:], *more], project)


def first_scan(rooms):
    return min((rooms / "scannet/scans").iterdir())


def test_every_example_is_short_and_has_a_test():
    assert max(len(text.splitlines()) for text in FILES.values()) < 40
    assert list(COMMANDS) == ["strips", "votenet", "height", "polish", "rooms", "peers"]


def test_another_backbone_whose_tokens_come_in_any_order(rooms, project):
    trained = train("strips", rooms, project)
    checkpoint = trained / "checkpoints/best-scst.ckpt"
    model = densecap3d.load(checkpoint)
    points = model.prepare(first_scan(rooms)).points
    with model.running():
        context = model.module.network.context(model.module.network(points)).xyz
    assert np.ptp(context[..., 0].numpy()) > 0.9 * np.ptp(points[..., 0].numpy())

    unknown = launch(["describe", first_scan(rooms), "--ckpt", checkpoint])
    assert unknown.returncode == 2
    assert "--import" in unknown.stderr
    for naming in ("--import=strips", "--config=strips.yaml"):
        again = run(["validate", naming, f"--ckpt_path={checkpoint}", "--trainer.accelerator=cpu"], project)
        assert results(again)["map@0.25"] == results(trained)["map@0.25"]


def test_another_detector_needs_its_loss(rooms, project, capsys):
    assert logged(train("votenet", rooms, project), "mle/objectness")
    args = [*fit_args("bica", rooms, project), "--config=votenet.yaml", "--model.detection_loss=null"]
    assert "--model.detection_loss" in refused(args, capsys)


def test_an_auxiliary_loss_with_its_own_head_starts_from_a_trained_bica(rooms, project, caplog):
    base = run(fit_args("bica", rooms, project, (1, 1, 0)), project)
    shutil.copy(base / "checkpoints/best-mle.ckpt", project / "bica.ckpt")
    rates = "--schedule.mle.detector_lr=0", "--schedule.mle.lr=1e-2", "--schedule.scst.epochs=0"
    trained, still = (train("height", rooms, project, *rates, f"--schedule.mle.lr={lr}") for lr in (1e-2, 0))
    assert "Took detector, context, prompter, decoder from bica.ckpt. New: objectives.height." in caplog.text
    head, kept = "objectives.height.head.weight", "network.detector.class_head.output.weight"
    assert not torch.equal(weights(trained)[head], weights(still)[head])
    assert torch.equal(weights(trained)[kept], weights(base)[kept])
    terms = {"vote": 10, "giou": 10, "cls": 1, "center": 5, "size": 1, "caption": 5, "top": 2}
    total = sum(weight * logged(trained, f"mle/{term}")[0] for term, weight in terms.items())
    assert logged(trained, "mle/loss")[0] == pytest.approx(total, rel=1e-5)
    assert (
        launch(["describe", first_scan(rooms), "--ckpt", trained / "checkpoints/best-mle.ckpt"]).returncode
        == 0
    )


def test_a_fourth_phase(rooms, project):
    trained = train("polish", rooms, project, "--schedule.extra.polish.lr=1e-2")
    assert results(trained)["checkpoint"]["chosen_by"] == "the highest bleu4@0.5 on the validation scans"
    assert results(trained)["epochs"] == {"detect": 1, "mle": 1, "scst": 1, "polish": 1}
    assert logged(trained, "polish/caption") != logged(trained, "polish/scst_caption")
    before, after = weights(trained, "best-scst"), weights(trained, "best-polish")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name.split(".")[1] for name in changed} == {"decoder"}
    assert "network.decoder.embedding.weight" not in changed
    saved = torch.load(trained / "checkpoints/last.ckpt")["optimizer_states"][0]
    assert saved["param_groups"][0]["momentum"] == 0.9


def test_another_data_source(rooms, project):
    for split, folder in zip(
        ("train", "train", "val"), sorted((rooms / "scannet/scans").iterdir()), strict=False
    ):
        scan, out = densecap3d.read_scan(folder), project / "npz" / split
        out.mkdir(parents=True, exist_ok=True)
        true = {"center": scan.objects.center, "size": scan.objects.size, "label": scan.objects.label % 2}
        np.savez(
            out / folder.name, xyz=scan.xyz, rgb=scan.rgb, caption=["A thing."] * len(scan.objects), **true
        )
    trained = train("rooms", rooms, project, without=("--data.scans", "--data.annotations"))
    assert results(trained)["class_ap"]["ap@0.25"].keys() == {"seat", "other"}
    assert densecap3d.load(trained / "checkpoints/best-scst.ckpt").module.classes == ("seat", "other")


def test_a_whole_new_model(rooms, project):
    trained = train("peers", rooms, project, "--trainer.limit_train_batches=1")
    assert list(results(trained)["phases"]) == ["detect", "mle", "scst"]
    assert densecap3d.load(trained / "checkpoints/best-scst.ckpt").module.can_caption


def test_the_toy_model_of_the_first_release_trains_and_describes(rooms, tmp_path, monkeypatch):
    samples = Path(__file__).parent / "samples"
    monkeypatch.syspath_prepend(samples)
    args = ["--config", samples / "toy.yaml", *data_args(rooms, tmp_path)]

    trained = run(["fit", *args], tmp_path)
    assert list(results(trained)["phases"]) == ["detect", "mle", "scst"]
    checkpoint = trained / "checkpoints/best-scst.ckpt"
    objects = densecap3d.load(checkpoint).describe(first_scan(rooms))
    assert objects
    assert all(isinstance(found.caption, str) for found in objects)

    del MODULES["toy", "ToyModule"], sys.modules["toy"]
    with pytest.raises(densecap3d.InputError, match="import the module that defines it"):
        densecap3d.load(checkpoint)
    validated = run(["validate", *args, "--ckpt_path", checkpoint], tmp_path)
    assert results(validated)["map@0.25"] == results(trained)["map@0.25"]
