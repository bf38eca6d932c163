"""Weights by name, from a server on loopback."""

import hashlib
import json
import multiprocessing
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from tests.tiny import data_args, epoch_args, refused, results, run

import densecap3d
from densecap3d.checkpoints.published import open_weights
from densecap3d.cli.main import main
from densecap3d.formats import downloads
from densecap3d.formats.downloads import PUBLISHED, Download, fetch

CONTENT = bytes(range(256)) * 4000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        content = self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2])
        self.server.meet()
        if not self.server.cut:
            self.wfile.write(content[len(content) // 2 :])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It takes the place of every published address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.cut, server.meet = {"/file": CONTENT}, [], False, lambda: None
        server.url = f"http://127.0.0.1:{server.server_port}"

        def here(download):
            return download and download._replace(url=f"{server.url}/{download.file}")

        for name, one in PUBLISHED.items():
            monkeypatch.setitem(
                PUBLISHED, name, one._replace(weights=here(one.weights), vocabulary=here(one.vocabulary))
            )
        monkeypatch.setenv("DENSECAP3D_WEIGHTS", str(tmp_path / "weights"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def download(server, sha256=hashlib.sha256(CONTENT).hexdigest()):
    return Download("file.pth", f"{server.url}/file", sha256)


@pytest.mark.parametrize("fault", ["cut", "cut, and no hash is known", "another hash"])
def test_a_bad_download_leaves_nothing_and_says_where_to_put_the_file(server, tmp_path, fault):
    wanted = download(server, None) if "known" in fault else download(server)
    server.cut, server.files["/file"] = "cut" in fault, CONTENT[::-1]
    with pytest.raises(densecap3d.InputError, match=f"{wanted.url}.* save it as {tmp_path}/weights/file.pth"):
        fetch(wanted)
    assert not list((tmp_path / "weights").iterdir())
    server.cut, server.files["/file"] = False, CONTENT
    assert fetch(wanted).read_bytes() == CONTENT


def test_two_processes_that_fetch_at_once_leave_one_whole_file(server, tmp_path):
    server.meet = threading.Barrier(2, timeout=60).wait  # halfway through both downloads
    processes = [
        multiprocessing.get_context("fork").Process(target=fetch, args=[download(server)]) for _ in range(2)
    ]
    for process in processes:
        process.start()
    assert [process.join() or process.exitcode for process in processes] == [0, 0]
    assert [path.read_bytes() for path in (tmp_path / "weights").iterdir()] == [CONTENT]


def test_nothing_is_fetched_unless_a_name_is_given(server, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    main(["weights"])
    listed = capsys.readouterr().out
    assert all(text in listed for text in (*PUBLISHED, "78.16", "non-commercial", "CC BY-NC-SA 3.0"))
    assert "densecap3d weights" in refused(["validate", "--ckpt_path=vote2cap-ppp"], capsys)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vote2cap").write_text("a file of that name")
    assert downloads.published("vote2cap") is None
    assert not server.asked


def test_a_name_follows_its_file_and_takes_no_other_kind(server, real_data, tmp_path):
    weights, cache = real_data / "weights", tmp_path / "weights"
    cache.mkdir()
    shutil.copyfile(weights / "ScanRefer_vocabulary.json", cache / "ScanRefer_vocabulary.json")
    shutil.copyfile(weights / "vote2cap_pp_fixture.pth", cache / "vote2cap-pp.pth")
    assert open_weights(Path("vote2cap-pp")).info.captions
    shutil.copyfile(weights / "votenet_xyz_color_normal.pth", cache / "vote2cap-pp.pth")
    with pytest.raises(
        densecap3d.InputError, match=r"holds a VoteNet .* but vote2cap-pp is a Vote2Cap-DETR\+"
    ):
        open_weights(Path("vote2cap-pp"))


def test_a_name_is_fetched_once_for_every_command(server, real_data, tmp_path):
    for name, file in {
        "vote2cap-pp.pth": "vote2cap_pp_fixture.pth",
        "ScanRefer_vocabulary.json": "ScanRefer_vocabulary.json",
        "votenet-xyz.pth": "votenet_xyz.pth",
    }.items():
        server.files[f"/{name}"] = (real_data / "weights" / file).read_bytes()
    scan = real_data / "scannet/scans/scene0000_00"
    main(["describe", str(scan), "--ckpt", "vote2cap-pp", "--out", str(tmp_path / "out.json")])
    assert all(
        found["caption"] for found in json.loads((tmp_path / "out.json").read_text())[scan.name]["objects"]
    )
    assert densecap3d.load("vote2cap-pp").module.can_caption

    args = [*data_args(real_data, tmp_path), "--model.points=4096"]
    scored = results(run(["validate", "--ckpt_path=votenet-xyz", *args], tmp_path))
    start = ["fit", "--config=spacap3d", "--model.init_from=votenet-xyz", "--schedule.mle.frozen=[detector]"]
    assert results(run([*start, *args, *epoch_args(0, 1, 0)], tmp_path))["map@0.25"] == scored["map@0.25"] > 0
    assert sorted(server.asked) == sorted(server.files.keys() - {"/file"})
