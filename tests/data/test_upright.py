import json

import numpy as np
from tests.formats.exports import Y_UP, turn

from densecap3d.data.folder import PlainFolder
from densecap3d.data.report import Problems
from densecap3d.formats.scans import read_scan


def test_a_folders_normals_turn_with_their_points(rooms, tmp_path):
    room = read_scan(rooms / "scannet/scans/scene0000_00")
    to_file = (Y_UP @ turn(0.4)).T
    np.save(tmp_path / "room.npy", np.hstack([room.xyz @ to_file, room.normals @ to_file]))
    box = {
        "label": "table",
        "center": (room.objects.center[0] @ to_file).tolist(),
        "size": np.abs(room.objects.size[0] @ Y_UP.T).tolist(),
        "yaw": 0.4,
    }
    (tmp_path / "room.json").write_text(json.dumps({"up": "y", "scale": 1, "objects": [box]}))
    (tmp_path / "train.txt").write_text("room")
    (tmp_path / "val.txt").write_text("")

    scan = PlainFolder(tmp_path, Problems()).read("room")
    np.testing.assert_allclose(scan.xyz - scan.xyz[0], room.xyz - room.xyz[0], atol=1e-4)
    np.testing.assert_allclose(scan.normals, room.normals, atol=1e-4)
