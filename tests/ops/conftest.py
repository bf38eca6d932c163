import pytest

from densecap3d.ops.backends import VARIABLE, installed


@pytest.fixture(params=["numba", "pyg"])
def backend(request, monkeypatch):
    """Each back end that runs on a CPU."""
    if not installed(request.param):
        pytest.skip(f"the {request.param} back end is not installed")
    monkeypatch.setenv(VARIABLE, request.param)
