"""What Scan2Cap's code computes from 64 real frames."""

from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest
import torch
from PIL import Image
from tests.multiview.recordings import write_sens

from densecap3d import load, read_scan
from densecap3d.formats.frames import read_recording
from densecap3d.multiview import scan_features
from densecap3d.multiview.enet import load_enet, normalize
from densecap3d.multiview.projection import project, read_view
from densecap3d.ops import box_iou
from densecap3d.structures.classes import CLASSES

FRAMES, WEIGHTS = "frames/scene0378_00", "weights/scannetv2_enet.pth"
ALIGNED, UNALIGNED = "frames_scan/scene0378_00_aligned_vert.npy", "frames_scan/scene0378_00_vert.npy"


@pytest.fixture(scope="module")
def golden(real_data):
    return dict(np.load(real_data / "golden/multiview.npz"))


@pytest.fixture(scope="module", params=["folder", "sens"])
def source(request, real_data, golden, tmp_path_factory):
    folder = real_data / FRAMES
    if request.param == "folder":
        return folder
    frames = [
        (
            (folder / f"color/{number}.jpg").read_bytes(),
            np.asarray(Image.open(folder / f"depth/{number}.png")),
            np.loadtxt(folder / f"pose/{number}.txt"),
        )
        for number in golden["frames"]
    ]
    camera = np.loadtxt(folder / "intrinsic/intrinsic_depth.txt")
    return write_sens(tmp_path_factory.mktemp("sens") / "a.sens", frames, camera, codecs=(2, 1))


@pytest.fixture(scope="module")
def features(real_data, source):
    return scan_features(real_data / ALIGNED, source, real_data / WEIGHTS)


def is_close(values, golden):
    return np.isclose(values, golden.astype(np.float32), rtol=1e-3, atol=1e-4)


def cells_of(xyz, pose, depth, camera):
    sighting, cells = project(xyz.T.astype(np.float32), pose, depth, camera), np.full(len(xyz), -1)
    cells[sighting.rows] = sighting.cells
    return cells


def test_the_frames_numbers(real_data, golden):
    assert [int(frame.name) for frame in read_recording(real_data / FRAMES).frames] == golden[
        "frames"
    ].tolist()


def test_one_frame_through_enet(real_data, golden, source):
    recording, enet = read_recording(source), load_enet(real_data / WEIGHTS)
    image = read_view(recording, recording.frames[golden["frames"].tolist().index(golden["frame"])]).image
    assert sha256(image.tobytes()).hexdigest() == golden["crop_sha256"]
    images, stats = torch.tensor(image)[None], []
    sample = normalize(images)[0, ::16, ::10].permute(2, 0, 1)
    np.testing.assert_allclose(sample, golden["input_sample"], rtol=0, atol=1e-6)
    for layer in (enet.after_stem, *enet.blocks):
        layer.register_forward_hook(lambda _, __, x: stats.append((x.mean(), x.abs().mean())))
    assert is_close(enet(images)[0].permute(2, 0, 1), golden["enet"]).all()
    np.testing.assert_allclose(stats, golden["block_stats"], rtol=0, atol=1e-4)


def test_what_each_frame_sees(real_data, golden, source):
    recording, xyz = read_recording(source), np.load(real_data / UNALIGNED)[:, :3]
    views = [(frame.pose, *read_view(recording, frame)[1:]) for frame in recording.frames]
    np.testing.assert_array_equal(np.rint([1000 * depth for _, depth, _ in views]), golden["depth_mm"])
    cells = np.array([cells_of(xyz, *view) for view in views])
    assert np.abs((cells >= 0).sum(1) - golden["points_per_frame"]).max() <= 3
    assert ((cells >= 0).sum(0) != golden["seen"]).sum() <= 25
    index = golden["frames"].tolist().index(golden["frame"])
    assert (cells[index] != golden["cell"]).sum() <= 2
    pose, depth, camera = views[index]
    probes = zip(golden["probe_xyz"], golden["probe_depth"], strict=True)
    cells = [cells_of(points, pose, np.full_like(depth, metres), camera) for points, metres in probes]
    assert (cells != golden["probe_cell"]).sum() <= 2


def test_pooled_features(golden, features):
    assert (~is_close(features[golden["rows"]], golden["pooled"]).all(1)).sum() <= 5
    np.testing.assert_allclose(features.mean(0, dtype=float), golden["pooled_mean"], rtol=0, atol=1e-3)


def test_the_published_detector_finds_the_office(real_data, features):
    scan = replace(read_scan(real_data / ALIGNED), multiview=features)
    found, truth = load(real_data / "weights/votenet_xyz_multiview.pth").describe(scan), scan.objects
    center, size = (
        torch.tensor([getattr(one, name) for one in found])[:, None] for name in ("center", "size")
    )
    overlaps = box_iou(center, size, torch.tensor(truth.center), torch.tensor(truth.size)).numpy()
    same = np.array([CLASSES.index(one.label) for one in found])[:, None] == truth.label
    assert ((overlaps > 0.25) & same).any(0).sum() >= 15
