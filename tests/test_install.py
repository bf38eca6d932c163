"""The built wheel, installed and used away from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from tests.tiny import fit_args, results

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-index", "--no-deps")

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def output(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_wheel_holds_every_file_and_trains_and_describes(rooms, tmp_path):
    source, home, work = (tmp_path / name for name in ("source", "venv", "work"))
    tracked = [
        name for name in output("git", "ls-files", "-z", cwd=ROOT).split("\0") if (ROOT / name).is_file()
    ]
    for name in tracked:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    output(*PIP, "wheel", *OFFLINE, "--no-build-isolation", "--no-cache-dir", source, cwd=tmp_path)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    wanted = {name.removeprefix("src/") for name in tracked if name.startswith("src/")}
    wanted |= {f"densecap3d/{name}" for name in tracked if name.startswith("configs/")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted

    venv.create(home, symlinks=True)
    python = home / "bin/python"
    output(*PIP, "--python", python, "install", *OFFLINE, wheel, cwd=tmp_path)
    # This lends it our dependencies, but not the hook that finds an editable install.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    work.mkdir()
    shipped = output(python, "-c", "from densecap3d.cli.configs import SHIPPED; print(SHIPPED)", cwd=work)
    assert Path(shipped.strip()).is_relative_to(packages)

    output(home / "bin/lightning", *fit_args("bica", rooms, work, config="bica.yaml"), cwd=work)
    assert list(results(work / "runs/run-001")["phases"]) == ["detect", "mle", "scst"]
    scan = min(rooms.glob("scannet/scans/*"))
    options = "--ckpt=runs/run-001/checkpoints/best-scst.ckpt", "--out=found.json", "--html=found.html"
    output(home / "bin/densecap3d", "describe", scan, *options, cwd=work)
    objects = json.loads((work / "found.json").read_text())[scan.name]["objects"]
    assert objects
    assert all(isinstance(found["caption"], str) for found in objects)
    assert scan.name in (work / "found.html").read_text(encoding="utf-8")


def test_everything_imports_where_no_cache_folder_is_writable():
    code = """
import importlib, pkgutil, numba.core.caching, densecap3d
numba.core.caching.CacheImpl._locator_classes = []
for module in pkgutil.walk_packages(densecap3d.__path__, "densecap3d."):
    if not module.name.endswith(("__main__", "triton_backend", "pyg_backend")):
        importlib.import_module(module.name)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
