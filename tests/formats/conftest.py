import pytest

from densecap3d.formats import surfaces


@pytest.fixture
def few_surface_points(monkeypatch):
    monkeypatch.setattr(surfaces, "SURFACE_POINTS", 2000)


@pytest.fixture
def vertices_only(monkeypatch):
    monkeypatch.setattr(surfaces, "COARSE", 1)
