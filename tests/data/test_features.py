import numpy as np
import pytest

from densecap3d.data.features import point_features, sample_rows
from densecap3d.formats.scans import read_scan
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features
from densecap3d.structures.scan import Scan


def test_channel_order():
    xyz = np.c_[np.ones((101, 2)), np.arange(101) + 2]
    scan = Scan("s", xyz, np.full((101, 3), 200, np.uint8), np.full((101, 3), 0.5), np.full((101, 128), 7))
    [row] = point_features(scan, Features(multiview=True), np.array([50]))
    color = [90.2 / 256, 102.8 / 256, 116.2 / 256]
    assert row.dtype == np.float32
    assert row == pytest.approx([1, 1, 52, *color, 0.5, 0.5, 0.5, *[7] * 128, 50 - 0.99])


@pytest.mark.parametrize("channel", ["color", "normal", "multiview"])
def test_missing_channel(channel):
    features = Features(**{"color": False, "normal": False, channel: True})
    with pytest.raises(InputError, match=f"bare.*{channel}"):
        point_features(Scan("bare", np.ones((4, 3))), features, np.arange(4))


@pytest.mark.parametrize("total", [1, 60, 100, 500])
def test_rows_repeat_only_when_they_must(total):
    rows = sample_rows(total, 100, np.random.default_rng(0))
    assert len(rows) == 100 and len(set(rows)) == min(total, 100) and rows.max() < total


def test_reference_input(real_data):
    golden = np.load(real_data / "golden/input.npz")
    scan = read_scan(real_data / "scannet_data/scene0000_00_aligned_vert.npy")
    points = point_features(scan, Features(normal=False), golden["rows"])
    np.testing.assert_allclose(points, golden["points"][:, [0, 1, 2, 3, 4, 5, 9]], atol=1e-6)
    np.testing.assert_array_equal(scan.point_object_id[golden["rows"]], golden["point_object_id"])
    np.testing.assert_array_equal(scan.objects.label, golden["label"])
