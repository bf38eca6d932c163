"""Captions of given boxes, with every model, and the box captioner from training to use."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from tests.tiny import data_args, fit_args, refused, results, run, tiny_module

from densecap3d import InputError, load
from densecap3d.data.rooms.truth import check, read_truth
from densecap3d.formats.evidence import read_evidence
from densecap3d.formats.predictions import CORNERS, PLACEHOLDER, read_predictions
from densecap3d.structures.detections import Proposals
from densecap3d.text.vocabulary import SPECIALS, Vocabulary
from densecap3d.training.evaluation import Evaluation

MODELS = ["bica", "spacap3d", "boxes"]
FIRST, SECOND = "scene0001_00", "scene0009_00"  # the validation rooms


@pytest.fixture(scope="module")
def trained(rooms, tmp_path_factory):
    """Each model's run. The box captioner's is long enough to name the objects."""
    runs = {}
    for model in MODELS:
        folder, epochs = tmp_path_factory.mktemp(model), 60 if model == "boxes" else 2
        runs[model] = run([*fit_args(model, rooms, folder, (0, epochs, 0)), "--schedule.mle.lr=2e-2"], folder)
    return {model: folder / "checkpoints/best-mle.ckpt" for model, folder in runs.items()}


@pytest.fixture
def command(trained, rooms, tmp_path):
    return lambda name, model, *flags: [
        name,
        f"--ckpt_path={trained[model]}",
        *data_args(rooms, tmp_path),
        *flags,
    ]


def submission(rooms, path, second):
    """Three true boxes of the first room, and those entries for the second."""
    entries = [
        {
            "caption": "theirs",
            "box": (item.center + CORNERS * item.size / 2).tolist(),
            "sem_prob": [float(row == 2) for row in range(18)],
            "obj_prob": [0.1, 0.9],
        }
        for item in read_truth(rooms)[FIRST].items[:3]
    ]
    path.write_text(json.dumps({FIRST: entries, SECOND: second}))
    return path


@pytest.mark.parametrize("model", MODELS)
def test_true_boxes_all_get_a_caption_and_no_precision(command, tmp_path, model):
    report = results(run(command("validate", model, "--evaluation.boxes=truth"), tmp_path))
    assert (report["boxes"], report["matched@0.5"]) == ("truth", report["objects"])
    assert report["rouge@0.5"] > 0
    assert not [name for name in report if name.startswith(("map", "ar@"))]
    assert report["class_ap"] == report["size_ap"] == {}


@pytest.mark.parametrize("second", [[], [PLACEHOLDER]], ids=["empty", "placeholder"])
@pytest.mark.parametrize("model", MODELS)
def test_a_files_boxes_are_scored_and_submitted_with_our_captions(command, rooms, tmp_path, model, second):
    path = submission(rooms, tmp_path / "theirs.json", second)
    flags = f"--evaluation.boxes={path}", "--data.eval_batch_size=1"
    scored = run(command("validate", model, *flags), tmp_path)
    assert (results(scored)["boxes"], results(scored)["matched@0.5"]) == ("file", 3)
    assert results(scored)["map@0.5"] is not None

    predicted = run(command("predict", model, *flags, "--evaluation.cut=0"), tmp_path)
    ours = read_predictions(predicted / "submission.zip").scenes
    torch.testing.assert_close(ours[FIRST].center, read_predictions(path).scenes[FIRST].center)
    evidence = read_evidence(scored / "results.evidence.csv")
    assert ours[FIRST].captions == [row.caption for row in evidence if row.scene_id == FIRST][:3]
    assert (ours[SECOND].captions, ours[SECOND].objectness.tolist()) == ([""], [0])


@pytest.mark.parametrize("model", ["bica", "spacap3d", "vote2cap-pp"])
@torch.no_grad()
def test_a_given_box_is_captioned_as_the_proposal_that_it_matches(model):
    torch.manual_seed(0)
    predictor = tiny_module(model).build(Vocabulary([*SPECIALS, *"abcdefgh"])).eval().predictor
    for layer in predictor.network.modules():  # so that the proposals, and their captions, differ
        if isinstance(layer, torch.nn.Linear) and layer not in set(predictor.network.detector.modules()):
            layer.weight.normal_()
    points, rows = torch.rand(2, 512, 10) * 4, [[5, 2, 9], [7]]
    located, scenes = predictor.propose(points)
    given = [
        Proposals(*(values[own] for values in list(vars(scene).values())[:-1]))
        for scene, own in zip(scenes, rows, strict=True)
    ]
    relocated, _ = predictor.propose(points, given=given)
    assert [relocated.proposal[0, :3].tolist(), relocated.proposal[1, :1].tolist()] == rows
    assert predictor.caption(relocated, [[0, 1, 2], [0]]) == predictor.caption(located, rows)


def test_the_box_captioner_learns_to_name_true_boxes_which_it_gets_by_default(trained, rooms):
    folder, truth = trained["boxes"].parents[1], read_truth(rooms)
    assert (results(folder)["boxes"], results(folder)["decoding"]) == ("truth", "consensus")
    rows = read_evidence(folder / "results.evidence.csv")
    named = [check(row.caption, truth[row.scene_id], row.object_id).get("class", False) for row in rows]
    assert sum(named) > 0.7 * len(named)


def test_the_box_captioner_loads_without_lightning_and_asks_for_boxes(trained, rooms):
    script = "import sys, densecap3d as d\n"
    script += "print(d.load(sys.argv[1]).module.method, 'lightning' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, trained["boxes"]], text=True)
    assert printed == "Method(decoding='consensus', beams=1, samples=64) False\n"
    with pytest.raises(InputError, match=r"--detector.*--boxes"):
        load(trained["boxes"]).describe(rooms / "scannet/scans" / FIRST)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--schedule.detect.epochs=1", "no detector to train"),
        ("--schedule.mle.keep=map@0.5", "that phase's scores are"),
        ("--model.detector=densecap3d.models.votenet.VoteNet", "it is given its boxes"),
        ("--model.detection_loss=densecap3d.objectives.SetLoss", "it is given its boxes"),
        ("--model.features.color=false", "a channel beside xyz"),
        ("--model.samples=1", "samples must be"),
    ],
)
def test_the_box_captioner_refuses_what_it_cannot_honour(rooms, tmp_path, capsys, flag, message):
    assert message in refused([*fit_args("boxes", rooms, tmp_path, (0, 1, 0)), flag], capsys)


def test_validate_and_predict_write_as_they_are_asked(command, tmp_path, capsys):
    def captions(*flags):
        scored = run(command("validate", "boxes", *flags), tmp_path)
        predicted = run(command("predict", "boxes", "--evaluation.cut=0", *flags), tmp_path)
        written = [row.caption for row in read_evidence(scored / "results.evidence.csv")]
        scenes = read_predictions(predicted / "submission.zip").scenes
        assert json.loads((predicted / "cut.json").read_text())["boxes"] == "truth"
        assert written == scenes[FIRST].captions + scenes[SECOND].captions
        return results(scored)["decoding"], written

    own, greedy, beam = captions(), captions("--evaluation.decoding=greedy"), captions("--evaluation.beams=3")
    assert [own[0], greedy[0], beam[0]] == ["consensus", "greedy", "beam"]
    assert own[1] != greedy[1] != beam[1]
    both = command("validate", "bica", "--evaluation.beams=3", "--evaluation.decoding=consensus")
    assert "a beam size goes with" in refused(both, capsys)


@pytest.mark.parametrize("protocol", ["vote2cap", "benchmark"])
@pytest.mark.parametrize("boxes", [None, "truth"])
def test_the_scores_that_a_setting_may_name_are_those_of_a_validation(command, tmp_path, protocol, boxes):
    flags = f"--evaluation.protocol={protocol}", f"--evaluation.boxes={boxes or 'null'}"
    scores = {name for name in results(run(command("validate", "bica", *flags), tmp_path)) if "@" in name}
    evaluation = Evaluation(protocol, meteor=False, boxes=boxes)
    evaluation.given = boxes and SimpleNamespace(kind=boxes)
    assert set(evaluation.score_names(True)) == {name for name in scores if "meteor" not in name}
