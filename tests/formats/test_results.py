import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from densecap3d import __version__
from densecap3d.formats.results import write_results


def test_results_are_strict_json_with_versions(tmp_path):
    path = tmp_path / "run/results.json"
    write_results(path, {"a": np.float32(1.5), "b": [math.nan, torch.tensor([math.inf, 2])], "c": Path("x")})
    results = json.loads(path.read_text())
    assert results.pop("versions").items() >= {("densecap3d", __version__), ("numpy", np.__version__)}
    assert results == {"a": 1.5, "b": [None, [None, 2]], "c": "x", "format_version": 1}


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "results.json"
    path.write_text("old")
    with pytest.raises(TypeError):
        write_results(path, {"a": object()})
    assert path.read_text() == "old"
