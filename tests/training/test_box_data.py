"""The box captioner on scans that are only boxes, and on a detector's proposals."""

import copy
import json

import numpy as np
import pytest
import torch
from tests.tiny import run, tiny_module, weights

from densecap3d import InputError, load
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.data.sampling import Epoch
from densecap3d.data.transforms import Augmentation
from densecap3d.formats.box_files import read_box_file
from densecap3d.formats.descriptions import write_descriptions
from densecap3d.formats.evidence import read_evidence
from densecap3d.metrics import Evaluator
from densecap3d.objectives import ConsensusDistillation
from densecap3d.structures.detections import DescribedObject, Description
from densecap3d.structures.inputs import Features, Inputs
from densecap3d.structures.scan import Scan
from densecap3d.training import BoxCaptionerModule
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.given import GivenBoxes
from densecap3d.training.noise import BoxNoise
from densecap3d.training.phases import Phase
from densecap3d.training.preparation import open_training_data
from densecap3d.training.schedule import Schedule
from densecap3d.training.trainer import make_trainer

LABELS = ["armchair", "desk", "trash can"]
COLORS = {"red": [200, 30, 30], "blue": [30, 30, 200]}
TRAIN, VAL = [f"room{number}" for number in range(8)], ["room8", "room9"]
BOXES_ONLY = Inputs(1, Features(normal=False, height=False), need_points=False)


def true_objects():
    """Four boxes a room, 2 m apart, and the caption of each."""
    rng, scans, captions = np.random.default_rng(0), {}, {}
    for name in TRAIN + VAL:
        scans[name] = {"objects": []}
        for place in range(4):
            label, color = str(rng.choice(LABELS)), str(rng.choice(list(COLORS)))
            box = {"center": [2 * place, rng.uniform(), 0.5], "size": [1, 1, 1]}
            scans[name]["objects"].append({"id": 10 + place, "label": label, "color": COLORS[color], **box})
            captions[f"{name}|{10 + place}|{label}"] = [f"a {color} {label} ."]
    return scans, captions


TRUE, CAPTIONS = true_objects()


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def changed(scans, change):
    """A copy in which each object has the fields that `change` gives for it."""
    return {name: {"objects": [one | change(one) for one in scan["objects"]]} for name, scan in scans.items()}


def box_data(folder, scans=TRUE, **options):
    for split, names in {"train": TRAIN, "val": VAL}.items():
        corpus = {key: texts for key, texts in CAPTIONS.items() if key.split("|")[0] in names}
        write(folder / f"ScanRefer_filtered_{split}.json", corpus)
    return ScanDataModule(
        write(folder / "objects.json", scans), folder, folder / "cache", workers=0, **options
    )


def box_module(features=0, **settings):
    config = tiny_module(
        "boxes", neighbors=2, detector={"width": 24, "reads": "boxes", "features": features}
    ).config
    return BoxCaptionerModule(config, decoding="greedy", **settings)


def trainer(folder, epochs=1, **evaluation):
    schedule = Schedule(
        mle=Phase(epochs=epochs, batch_size=8, lr=3e-2, final_lr=1e-3), clip=1.0, optimizer="muon"
    )
    options = {"accelerator": "cpu", "enable_progress_bar": False, "default_root_dir": folder}
    return make_trainer(schedule, Evaluation(meteor=False, **evaluation), **options)


def training_batch(module, data):
    open_training_data(module, data, [True])
    data.epoch = Epoch(0, 8, Augmentation(), "per_object")
    module.classes = data.classes
    module.build(data.vocabulary).eval()
    return next(iter(data.train_dataloader()))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("boxes"), box_module()
    trainer(folder, epochs=60).fit(module, datamodule=box_data(folder))
    return module, next(folder.rglob("best-mle.ckpt"))


def test_it_learns_labels_and_colours_without_a_point(trained):
    rows = list(read_evidence(trained[1].parents[1] / "results.evidence.csv"))
    assert len(rows) == 8
    assert [row.caption for row in rows] == [row.references[0] for row in rows]


def test_the_same_weights_take_the_colours_from_a_scans_points(trained, tmp_path):
    rng = np.random.default_rng(0)
    floor = np.c_[rng.uniform([-1, -1, 0], [5, 3, 0], (3000, 3)), np.full((3000, 3), 120)]
    objects = [{"label": "desk", "center": [x, 1, 0.6], "size": [1, 1, 1]} for x in (0, 3)]
    inside = [
        np.c_[one["center"] + rng.uniform(-0.5, 0.5, (1000, 3)), np.tile(rgb, (1000, 1))]
        for one, rgb in zip(objects, COLORS.values(), strict=True)
    ]
    np.savetxt(tmp_path / "room.xyz", np.vstack([floor, *inside]), "%.3f %.3f %.3f %d %d %d")
    boxes = write(tmp_path / "boxes.json", {"objects": objects})
    described = load(trained[1]).describe(tmp_path / "room.xyz", boxes=boxes, up="z", scale=1)
    assert [one.caption for one in described] == ["a red desk .", "a blue desk ."]


def test_no_true_label_colour_or_box_reaches_the_captioner(trained, tmp_path):
    def prompts(truth, proposals):
        """What the decoder is told of each matched proposal."""
        module, seen = BoxCaptionerModule.load_from_checkpoint(trained[1]), []
        module.network.prompter.register_forward_hook(lambda _, __, tokens: seen.append(tokens.features))
        boxes = write(tmp_path / "proposals.json", proposals)
        validation = trainer(tmp_path, protocol="leo", boxes=boxes)
        validation.validate(module, datamodule=box_data(tmp_path, truth), verbose=False)
        assert validation.evaluation.results["matched@0.5"] == 8
        return torch.cat(seen)

    def falsify(one):
        return {"label": "desk", "color": [0, 255, 0], "size": [1.1, 0.9, 1.2]}

    proposals = changed(TRUE, lambda one: {"score": 0.9})
    other_truth = changed(TRUE, falsify)
    other_truth["room8"]["objects"].append({"id": 0, "center": [1, 0, 1], **falsify(None)})
    expected = prompts(TRUE, proposals)
    assert torch.equal(prompts(other_truth, proposals), expected)
    assert not torch.allclose(prompts(TRUE, changed(proposals, falsify)), expected, atol=0.01)


def test_a_proposal_takes_its_duplicates_label_and_only_the_best_objects_are_neighbours(tmp_path, caplog):
    def proposal(label, score, x):
        return {"label": label, "score": score, "center": [x, 0, 0], "size": [1, 1, 1]}

    objects = [
        *(proposal("desk", 0.6, 0), proposal("Armchair", 0.5, 0.1), proposal("armchair", 0.4, 0)),
        *(proposal("trash_can", 0.2, 2), proposal("ceiling", 0.9, 4), proposal("unicycle", 0.9, 6)),
    ]
    path = write(tmp_path / "proposals.json", {"room8": {"objects": objects}, "room9": {"objects": []}})
    data = box_data(tmp_path)
    data.open(BOXES_ONLY, ["val"], undescribed=False, seed=0)
    given = GivenBoxes(path, data, "val")
    labels = [data.classes[index] for index in given["room8"].class_prob.argmax(1)]
    assert labels == ["armchair", "armchair", "armchair", "trash can", "others", "others"]
    assert given["room8"].neighbor.tolist() == [True, False, False, False, False, True]
    assert given.unknown_labels == {"ceiling": 1, "unicycle": 1}
    assert "2 boxes count as \"others\", as the model lacks 'ceiling' (1)" in caplog.text
    assert len(given["room9"].kept) == 0


def test_what_describe_writes_of_an_aligned_scan_is_a_file_of_proposals(tmp_path):
    chair = DescribedObject("chair", 0.75, (1, 2, 0.5), (1, 1, 1), 0.0, "a chair .")
    description = Description(Scan("room", np.zeros((1, 3))), [chair], np.eye(3)[2], axes=np.eye(3))
    write_descriptions(tmp_path / "found.json", {tmp_path / "room.ply": description})
    boxes = read_box_file(tmp_path / "found.json")["room"]
    assert (boxes.labels, boxes.score.tolist(), boxes.center.tolist()) == (["chair"], [0.75], [[1, 2, 0.5]])


def test_training_on_proposals_matches_each_object_to_its_best_one(tmp_path):
    proposals = changed(TRUE, lambda one: {"label": "desk", "size": [3 if one["id"] == 10 else 1.1, 1, 1]})
    for scan in proposals.values():
        scan["objects"].reverse()
    module, data = box_module(proposals=write(tmp_path / "proposals.json", proposals)), box_data(tmp_path)
    trainer(tmp_path).fit(module, datamodule=data)
    batch = training_batch(module, data)
    found = module.detect(batch, for_loss=False)
    assert found.detections.class_prob[:, :4, data.classes.index("desk")].all()
    assert module.detection_losses(found, batch)[1].tolist() == [[-1, 2, 1, 0]] * 8


def test_feature_vectors_reach_a_model_that_asks_for_them(tmp_path):
    data = box_data(tmp_path, changed(TRUE, lambda one: {"features": [one["id"], 0, 1]}))
    module = box_module(features=3)
    batch = training_batch(module, data)
    other = copy.copy(batch)
    other.box_features = batch.box_features.flip(-1)
    assert not torch.allclose(module.detect(batch, False).features, module.detect(other, False).features)
    other.box_features = None
    with pytest.raises(InputError, match="reads 3 features a box, but these have 0"):
        module.detect(other, False)


def test_the_fingerprint_follows_the_colours_and_max_words_keeps_the_commonest(tmp_path):
    def opened(scans):
        data = box_data(tmp_path, scans, max_words=2)
        data.open(BOXES_ONLY, ["train"], undescribed=False, seed=0)
        return data

    data = opened(TRUE)
    assert data.vocabulary.words[4:] == (".", "a")
    assert data.fingerprint != opened(changed(TRUE, lambda one: {"color": [9, 9, 9]})).fingerprint


@pytest.mark.parametrize(
    ("scans", "message"),
    [
        ({name: TRUE[name] for name in TRAIN[1:]}, "objects.json lacks room0"),
        (changed(TRUE, lambda one: {"id": one["id"] + 1}), "room0, object 10"),
        (changed(TRUE, lambda one: {"id": 10}), "the same id"),
        (changed(TRUE, lambda one: {"color": None}), "room0 has no colours"),
        (changed(TRUE, lambda one: {"color": None} if one["id"] == 12 else {}), "object 2: has no color"),
        (changed(TRUE, lambda one: {"color": [0.1, 0.5, 1]}), "seem to run from 0 to 1"),
        (changed(TRUE, lambda one: {"color": [0, 0, 256]}), "from 0 to 255"),
        (changed(TRUE, lambda one: {"size": [900, 900, 900]}), "must be in metres"),
        (changed(TRUE, lambda one: {"score": 90}), "score must be from 0 to 1"),
        (changed(TRUE, lambda one: {"yaw": 0.5}), "axis-aligned"),
        (changed(TRUE, lambda one: {"captions": ["a desk"]}), "belong in data.annotations"),
        (changed(TRUE, lambda one: {"features": [0] * one["id"]}), "object 1: features must be 10 numbers"),
        (TRUE | changed({"room1": TRUE["room1"]}, lambda one: {"features": [1]}), "the same fields"),
        (TRUE | {"room1": TRUE["room1"] | {"up": [0, 1, 0]}}, "with z up"),
        (TRUE | {"room1": TRUE["room1"] | {"units": "mm"}}, "'units' is not read"),
        (TRUE["room0"], "expected each scan's boxes"),
    ],
)
def test_a_faulty_file_of_boxes_is_refused(tmp_path, scans, message):
    with pytest.raises(InputError, match=message):
        box_data(tmp_path, scans).open(BOXES_ONLY, ["train"], undescribed=False, seed=0)


@pytest.mark.parametrize("model", ["bica", "boxes"])
def test_a_model_that_reads_points_refuses_boxes_alone(tmp_path, model):
    with pytest.raises(InputError, match="boxes without points"):
        open_training_data(tiny_module(model), box_data(tmp_path), [True])


def test_leo_matches_mask3ds_proposals_as_the_leaderboard_does(real_data, tmp_path):
    (tmp_path / "val.json").symlink_to(real_data / "captions/corpus_val.json")
    data = ScanDataModule(real_data / "objects/true.json", tmp_path / "val.json", tmp_path)
    data.open(BOXES_ONLY, ["val"], undescribed=False, seed=0)
    given = GivenBoxes(real_data / "objects/mask3d_val.json", data, "val")
    evaluator = Evaluator(data.references("val"), "leo", classes=data.classes)
    results = [evaluator.match(name, scene, data.objects(name)) for name, scene in given.scenes.items()]
    scores = evaluator.score(results, captions=False).scores
    assert (scores["matched@0.5"], scores["matched@0.25"], scores["objects"]) == (1695, 1871, 2068)


def test_distillation_trains_on_each_objects_consensus_caption(trained, tmp_path):
    module = BoxCaptionerModule.load_from_checkpoint(
        trained[1], objectives={"distill": ConsensusDistillation}
    )
    module.eval()
    data = box_data(tmp_path)
    open_training_data(module, data, [True], module.classes)
    data.epoch = Epoch(0, 4, Augmentation(), "per_object")
    first, second = data.train_dataloader()
    expected = module.losses(second, ["caption"]).total  # these weights have learnt the one reference
    module.losses(first, ["distill"])
    torch.testing.assert_close(module.losses(second, ["distill"]).total, expected)

    captions = module.objectives["distill"].captions
    for key, tokens in captions.items():
        captions[key] = tokens[::-1]
    assert module.losses(second, ["distill"]).total > 10 * expected


def test_distillation_hides_and_confuses_fewer_boxes(tmp_path, monkeypatch):
    module = box_module(noise=BoxNoise(drop=0.6, confuse=0.3), objectives={"distill": ConsensusDistillation})
    batch = training_batch(module, box_data(tmp_path))
    module.objectives["distill"] = ConsensusDistillation(module.network, samples=2)
    applied = []
    monkeypatch.setattr(BoxNoise, "__call__", lambda noise, boxes, _: applied.append(noise) or boxes)
    for objective in ("distill", "caption"):
        module.train().losses(batch, [objective])
    assert (applied[0].drop, applied[0].confuse) == pytest.approx((0.2, 0.1))
    assert applied[1] == module.noise


def test_the_recipe_resumes_within_its_distillation_with_the_same_teacher(tmp_path):
    data = box_data(tmp_path)
    args = [
        *("fit", "--config=boxes", f"--data.scans={data.scans}", f"--data.annotations={tmp_path}"),
        *(f"--trainer.default_root_dir={tmp_path / 'runs'}", "--trainer.accelerator=cpu"),
        *("--evaluation.meteor=false", "--evaluation.decoding=greedy", "--data.workers=0"),
        *("--schedule.mle.epochs=1", "--schedule.extra.distill.epochs=1", "--schedule.extra.distill.lr=0.1"),
        "--schedule.extra.distill.batch_size=2",
    ]
    unbroken = run(args, tmp_path)
    stopped = run([*args, "--trainer.max_steps=3"], tmp_path)
    resumed = run([*args, f"--ckpt_path={stopped / 'checkpoints/last.ckpt'}"], tmp_path)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    assert load(resumed / "checkpoints/best-distill.ckpt").classes == (*LABELS, "others")
