"""`describe` with another detector's boxes, with a person's, and with frames."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tests.geometry.rooms import CENTERS, furnished_room
from tests.inference.detectors import read_room
from tests.tiny import fit_args, refused, results, run, tiny_module

import densecap3d
from densecap3d.cli.main import main
from densecap3d.formats.labels import read_labels
from densecap3d.geometry.frame import Frame
from densecap3d.inference.model import Model
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.scan import Scan
from densecap3d.text.vocabulary import Vocabulary
from densecap3d.training.weights import in_memory

WORDS = Vocabulary.from_captions([["a", "red", "chair", "by", "the", "door"]])


def captioner(model):
    torch.manual_seed(0)
    module = tiny_module(model).build(WORDS)
    module.can_caption = True
    return module


@pytest.fixture
def given(monkeypatch):
    """Has a captioner write, for each box, the class and size that it was given."""

    def echo(self, located, chosen, *_):
        (boxes,) = self.given
        sizes = boxes.size.sort(1).values.tolist()
        names = [self.classes[label] for label in boxes.class_prob.argmax(1)]
        return [[" ".join([names[row], *(f"{side:.1f}" for side in sizes[row])]) for row in chosen[0]]]

    predictor = type(captioner("boxes").predictor)
    propose = predictor.propose

    def remember(self, points, groups=None, given=None):
        object.__setattr__(self, "given", given)
        return propose(self, points, groups, given)

    monkeypatch.setattr(predictor, "propose", remember)
    monkeypatch.setattr(predictor, "caption", echo)


def write_boxes(path, labels, center, size, **frame):
    objects = [
        {"label": name, "center": list(c), "size": list(s)}
        for name, c, s in zip(labels, center, size, strict=True)
    ]
    path.write_text(json.dumps({"objects": objects, **frame}, default=float))
    return path


def test_a_persons_boxes_reach_the_captioner_in_its_frame_and_come_back_as_they_were(rooms, tmp_path, given):
    model = Model(captioner("boxes").predictor)
    room = densecap3d.read_scan(min((rooms / "scannet/scans").iterdir()))
    true, y_up = room.objects, 1000 * np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
    scan = replace(room, xyz=room.xyz @ y_up + 5000, normals=None, objects=None, aligned=False)
    labels = ["Hatstand", "couch", "Office_chair", *(CLASSES[label].upper() for label in true.label[3:])]
    center, size = true.center @ y_up + 5000, true.size @ abs(y_up)
    path = write_boxes(tmp_path / "boxes.json", labels, center, size, up="y", scale=0.001)
    found = model.describe(scan, boxes=path)
    assert [one.label for one in found] == labels
    np.testing.assert_allclose([[*one.center, *one.size] for one in found], np.hstack([center, size]))
    assert [one.caption.split()[0] for one in found] == [
        "others",
        "sofa",
        "chair",
        *(name.lower().split()[0] for name in labels[3:]),
    ]
    assert ["no class for 'Hatstand'." in note for note in found.notes] == [True]
    seen = [[float(side) for side in one.caption.split()[1:]] for one in found]
    np.testing.assert_allclose(seen, np.sort(true.size), atol=0.1)

    write_boxes(path, labels, center * [1, 0, 1] + [0, 5000, 0], size, up="y", scale=0.001)
    assert "under the floor by half their height" in model.describe(scan, boxes=path).notes[0]
    write_boxes(path, labels, center, size * 1000, up="y", scale=0.001)
    with pytest.raises(densecap3d.InputError, match="m long, in a scan of"):
        model.describe(scan, boxes=path)
    with pytest.raises(densecap3d.InputError, match="its up is y, and --up is z"):
        model.describe(scan, boxes=path, up="z")
    center[1] += 50_000
    write_boxes(path, labels, center, size, up="y", scale=0.001)
    with pytest.raises(densecap3d.InputError, match=r"object 1 \(couch\) lies outside the scan"):
        model.describe(scan, boxes=path)


def test_boxes_that_stand_on_another_axis_than_the_one_found_are_refused(tmp_path, monkeypatch):
    y_up, model = Frame("y"), Model(captioner("boxes").predictor)
    xyz = y_up.to_file(furnished_room().xyz)
    scan = Scan("room", xyz, np.zeros(xyz.shape, np.uint8))
    size = y_up.size_to_file(np.c_[[[0.5, 0.5]] * 7, 2 * CENTERS[:, 2]])
    path = write_boxes(tmp_path / "a.json", ["chair"] * 7, y_up.to_file(CENTERS), size)
    assert model.describe(scan, boxes=path).up.tolist() == [0, 1, 0]
    monkeypatch.setattr("densecap3d.inference.preparation.find_pose", lambda *_: Frame("z"))
    with pytest.raises(densecap3d.InputError, match="seems to have z up, and its boxes y"):
        model.describe(scan, boxes=path)


def test_a_box_without_a_proposal_gets_no_caption_and_is_counted(rooms, tmp_path):
    model, room = Model(captioner("bica").predictor), read_room(rooms)
    proposed = model.describe(room, min_score=0)[0]
    speck = room.xyz[0], [0.01, 0.01, 0.01]
    path = write_boxes(
        tmp_path / "a.json", ["chair", "cup"], *zip((proposed.center, proposed.size), speck, strict=True)
    )
    found = model.describe(room, boxes=path)
    assert [one.caption is None for one in found] == [False, True]
    assert found.notes[0].startswith("1 of the 2 boxes have no caption")


@pytest.fixture
def turned(rooms, tmp_path):
    """A room with y up, turned by 0.5 about it, and a file with a table at another angle and a chair."""
    room = densecap3d.read_scan(min((rooms / "scannet/scans").iterdir()))
    axes = Frame("y", yaw=0.5).axes
    np.save(tmp_path / "room.npy", np.hstack([room.xyz @ axes, room.rgb]))
    table, chair = (room.objects.center[:2] @ axes).tolist()
    objects = [{"label": "table", "center": table, "size": [2, 0.8, 0.5], "yaw": 0.8}]
    objects.append({"label": "chair", "center": chair, "size": [1, 1, 1], "caption": "Mine.", "id": 4})
    (tmp_path / "drawn.json").write_text(json.dumps({"objects": objects}))
    torch.save(in_memory(captioner("boxes")).content, tmp_path / "boxes.ckpt")
    return ["describe", "room.npy", "--ckpt=boxes.ckpt", "--decoding=greedy", "--up=y", "--scale=1"]


def test_a_drawn_box_turns_about_up_and_is_the_same_when_read_back(turned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main([*turned, "--boxes=drawn.json", "--out=first.json"])
    main([*turned, "--boxes=first.json", "--out=second.json"])
    for name in ("first.json", "second.json"):
        corners = np.array(json.loads(Path(name).read_text())["room"]["objects"][0]["corners"])
        edges = corners[[4, 1]] - corners[0]
        np.testing.assert_allclose(edges, [[2 * np.cos(0.8), 0, -2 * np.sin(0.8)], [0, 0.8, 0]], atol=0.02)
    drawn, last = (read_labels(Path(name)) for name in ("drawn.json", "second.json"))
    for given, kept in zip(drawn.model_frame(last.up), last.model_frame(last.up), strict=True):
        np.testing.assert_allclose(kept, given, atol=1e-9)  # so both train alike
    assert (last.objects[1].references, last.objects[1].id) == (("Mine.",), 4)


def test_the_boxes_of_another_scan_frame_or_unit_are_refused(turned, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("copy").mkdir()
    twin, other = shutil.copy("room.npy", "copy"), shutil.copy("room.npy", "other.npy")
    both = [*turned[:2], twin, *turned[2:]]
    assert "for several scans" in refused([*both, "--boxes=drawn.json"], capsys)
    main([*turned, "--boxes=drawn.json", "--out=out.json"])
    assert "none for 'other'" in refused(["describe", other, *turned[2:], "--boxes=out.json"], capsys)

    entry = json.loads(Path("out.json").read_text())["room"]
    Path("paths.json").write_text(json.dumps({"room.npy": entry, twin: entry | {"objects": []}}))
    main([*both, "--boxes=paths.json", "--out=out.json"])
    assert [len(one["objects"]) for one in json.loads(Path("out.json").read_text()).values()] == [2, 0]

    tiny = [one | {"size": [1e-3] * 3} for one in entry["objects"]]
    for change, message in (({"frame": "scannet-aligned"}, "in the frame"), ({"objects": tiny}, "no point")):
        Path("wrong.json").write_text(json.dumps({"room": entry | change}))
        assert message in refused([*turned, "--boxes=wrong.json"], capsys)


def test_only_describe_takes_another_detectors_boxes():
    model = Model(captioner("boxes").predictor, captioner("bica").predictor)
    for job in (model.describe_points, model.attention):
        with pytest.raises(densecap3d.InputError, match="use describe"):
            job(torch.zeros(1, 512, 10))


def test_a_captioner_behind_a_published_detector_keeps_its_boxes(real_data, tmp_path, given, capsys):
    torch.save(in_memory(captioner("boxes")).content, path := tmp_path / "boxes.ckpt")
    scan, detector = real_data / "scannet/scans/scene0470_00", real_data / "weights/votenet_xyz.pth"
    alone = densecap3d.load(detector).describe(scan)
    main(
        [
            "describe",
            *map(str, [scan, "--ckpt", path, "--detector", detector, "--out", tmp_path / "out.json"]),
        ]
    )
    found = json.loads((tmp_path / "out.json").read_text())[scan.name]["objects"]
    assert (
        [(one["label"], tuple(one["center"])) for one in found]
        == [(one.label, one.center) for one in alone]
        != []
    )
    assert all(one["caption"].startswith(one["label"]) for one in found)
    assert "--detector" in refused(["describe", scan, "--ckpt", path], capsys)
    assert "find boxes" in refused(["describe", scan, "--ckpt", detector, "--detector", path], capsys)
    assert "take no beam size" in refused(
        ["describe", scan, "--ckpt", detector, "--decoding=consensus"], capsys
    )


def test_a_model_of_generated_rooms_says_so_wherever_it_describes_another(rooms, tmp_path, capsys):
    checkpoint = run(fit_args("bica", rooms, tmp_path, (1, 0, 0)), tmp_path) / "checkpoints/best-detect.ckpt"
    generated = min(rooms.glob("scannet/scans/*/*.ply"))
    (other := tmp_path / "real.ply").write_bytes(
        generated.read_bytes().replace(b"densecap3d synth", b"my phone")
    )
    assert densecap3d.load(checkpoint).describe(generated).notes == ()
    outputs = "--out", tmp_path / "out.json", "--html", tmp_path / "out.html"
    main(["describe", *map(str, [other, "--ckpt", checkpoint, "--up=z", "--scale=1", *outputs])])
    for text in (capsys.readouterr().out, *(path.read_text() for path in outputs[1::2])):
        assert "seen only generated rooms" in text
        assert "vote2cap-pp" in text


def test_from_frames_to_boxes_and_to_both_papers_results(real_data, tmp_path, capsys):
    name, weights = "scene0378_00", real_data / "weights"
    scans = shutil.copytree(real_data / "frames_scan", tmp_path / "scannet_data")
    describe = [
        "describe",
        scans / f"{name}_aligned_vert.npy",
        "--ckpt",
        weights / "votenet_xyz_multiview.pth",
    ]
    assert "--frames" in refused(describe, capsys)
    frames = "--frames", real_data / "frames"
    main(
        [
            *map(
                str,
                [
                    *describe,
                    *frames,
                    "--enet",
                    weights / "scannetv2_enet.pth",
                    "--out",
                    tmp_path / "out.json",
                ],
            )
        ]
    )
    assert len(json.loads((tmp_path / "out.json").read_text())[name]["objects"]) > 15

    for path in list(scans.iterdir()):  # the same scan once more, to train on
        shutil.copy(path, scans / path.name.replace(name, "scene0378_01"))
        (tmp_path / "frames").mkdir(exist_ok=True)
    for scene in (name, "scene0378_01"):
        (tmp_path / "frames" / scene).symlink_to(real_data / "frames" / name)
    corpus = json.loads((real_data / "captions/corpus_val.json").read_text())
    own = {key: texts for key, texts in corpus.items() if key.startswith(name)}
    (tmp_path / "corpus.json").write_text(
        json.dumps(own | {key.replace("_00|", "_01|"): own[key] for key in own})
    )
    (scans / "scannetv2_train.txt").write_text("scene0378_01")
    (scans / "scannetv2_val.txt").write_text(name)
    make = [
        "multiview",
        "--scans",
        scans,
        "--frames",
        tmp_path / "frames",
        "--weights",
        weights / "scannetv2_enet.pth",
    ]
    main(list(map(str, [*make, "--every=4", "--out", scans / "enet_feats_maxpool.hdf5"])))
    for model in ("bica", "spacap3d"):
        data = f"--data.scans={scans}", f"--data.annotations={tmp_path / 'corpus.json'}"
        flags = "--model.features.color=false", "--model.features.multiview=true"
        report = results(run([*fit_args(model, real_data, tmp_path), *data, *flags], tmp_path))
        assert (report["objects"], report["config"]["model"]["features"]["multiview"]) == (16, True)
