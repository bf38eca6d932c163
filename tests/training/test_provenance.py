"""Weights carry what made them, and the cut that their validation chose."""

import csv
import importlib
import itertools
import json
import shutil
from functools import partial

import pytest
from lightning.pytorch import callbacks
from tests.tiny import data_args, fit_args, refused, results, room_data, run, tiny_arguments, tiny_module
from tests.training.extras import Shrink, WithFile
from tests.training.watching import Scripted

from densecap3d.checkpoints.digests import code_digest, file_digest, weights_digest
from densecap3d.checkpoints.format import Checkpoint
from densecap3d.cli.main import main
from densecap3d.training import BiCAModule
from densecap3d.training.evaluation import Evaluation
from densecap3d.training.phases import Phase
from densecap3d.training.provenance import classes_in
from densecap3d.training.schedule import Schedule
from densecap3d.training.trainer import make_trainer


def info(folder, name):
    return Checkpoint.read(folder / f"checkpoints/{name}.ckpt").info


def test_weights_keep_the_cut_of_their_own_validation(train, rooms, tmp_path, monkeypatch):
    cuts, judged = (number / 10 for number in itertools.count(1)), []

    def detection_cut(scenes):
        judged.append([scene.objects for scene in scenes])
        return next(cuts)

    def schedule():
        return Schedule(Phase(3, 10), Phase(1, 10), validate_every=1)

    monkeypatch.setattr("densecap3d.training.evaluation.detection_cut", detection_cut)
    folder, watch = train(schedule=schedule(), evaluation=Scripted(1, 9, 2), max_epochs=3)
    assert (info(folder, "best-detect").cut, info(folder, "last").cut) == (0.2, 0.3)
    data = watch.trainer.datamodule
    assert judged[0] == [len(data.objects(name)) for name in data.scene_ids("val", described=False)]

    # Given boxes say nothing about the detector's scores, so the phase keeps the cut that it started with.
    resumed = make_trainer(schedule(), Evaluation(meteor=False), accelerator="cpu", enable_progress_bar=False)
    monkeypatch.setattr(resumed.record, "check_resumed", lambda checkpoint: None)
    resumed.evaluation.boxes = "truth"
    last = folder / "checkpoints/last.ckpt"
    resumed.fit(tiny_module("bica"), datamodule=room_data(rooms, tmp_path / "cache"), ckpt_path=last)
    assert (info(folder, "best-detect").cut, info(folder, "best-mle").cut) == (0.2, 0.2)


@pytest.fixture
def rows(capsys):
    """The names of the rows that `compare` makes, and each row's cells."""

    def compare(*folders):
        capsys.readouterr()
        main(["compare", *map(str, folders), "--format=csv"])
        return {row["Run"]: row for row in csv.DictReader(capsys.readouterr().out.splitlines())}

    return compare


def quick_run(rooms, folder, seed, *flags):
    args = [*fit_args("bica", rooms, folder, (0, 1, 0)), "--trainer.limit_train_batches=1"]
    return run([*args, f"--seed_everything={seed}", *flags], folder)


def test_validations_are_seeds_only_if_their_weights_were_made_alike(rooms, tmp_path, rows):
    def validate(trained, *flags):
        checkpoint = trained / "checkpoints/best-mle.ckpt"
        return run(["validate", f"--ckpt_path={checkpoint}", *data_args(rooms, tmp_path), *flags], tmp_path)

    other = shutil.copytree(rooms / "scanrefer", tmp_path / "other")
    captions = other / "ScanRefer_filtered_train.json"
    captions.write_text(json.dumps(json.loads(captions.read_text())[1:]))
    changes = [], [], [f"--data.annotations={other}"], ["--trainer.accumulate_grad_batches=2"]
    trained = [quick_run(rooms, tmp_path, seed, *flags) for seed, flags in enumerate(changes)]
    scored = [validate(folder) for folder in trained]

    table = rows(*scored)
    assert list(table) == ["run-005, run-006", "run-007", "run-008"]
    assert table["run-007"]["trained.data.fingerprint"].endswith(
        results(trained[2])["data"]["fingerprint"][:8]
    )
    assert table["run-008"]["trained.trainer.accumulate_grad_batches"] == "'2"
    assert list(rows(scored[0], validate(trained[0], "--seed_everything=7"))) == ["run-005", "run-009"]


def test_runs_whose_starting_weights_or_own_code_changed_in_between_are_not_seeds(
    rooms, tmp_path, rows, monkeypatch
):
    start, code = tmp_path / "start.ckpt", tmp_path / "edited_objective.py"
    code.write_text("from tests.training.extras import Shrink\nclass Mine(Shrink): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    flags = [f"--model.init_from={start}", "--model.objectives={mine: edited_objective.Mine}"]
    flags += ["--schedule.mle.objectives=[detection, caption, mine]"]

    shutil.copy(quick_run(rooms, tmp_path, 0) / "checkpoints/best-mle.ckpt", start)
    first, second = (quick_run(rooms, tmp_path, seed, *flags) for seed in (0, 1))
    assert info(first, "best-mle").provenance["start"] == weights_digest(Checkpoint.read(start).weights())
    code.write_text(code.read_text() + "Mine.weight = lambda self, term: 2\n")
    edited = quick_run(rooms, tmp_path, 2, *flags)
    shutil.copy(first / "checkpoints/best-mle.ckpt", start)
    restarted = quick_run(rooms, tmp_path, 3, *flags)
    assert list(rows(first, second, edited, restarted)) == ["run-002, run-003", "run-004", "run-005"]

    # A resumed run keeps what it started from, and records an edit as a change.
    before = info(restarted, "last").provenance
    code.write_text(code.read_text() + "Mine.weight = lambda self, term: 3\n")
    run(["fit", f"--ckpt_path={restarted / 'checkpoints/last.ckpt'}", "--schedule.mle.epochs=2"], tmp_path)
    after = info(restarted, "best-mle").provenance
    assert (after["seed"], after["start"]) == (3, before["start"])
    assert after["changes"]["code"] == [{"step": 1, "from": before["code"], "to": after["code"]}]


def test_the_digest_of_code_follows_the_users_imports_and_no_library(tmp_path, monkeypatch):
    for folder in ("lab", "site-packages"):
        (tmp_path / folder).mkdir()
    files = {
        "lab/__init__.py": "",
        "lab/model.py": "import lab_library, lab_sizes\nfrom .layers import WIDTH\nclass Model: pass\n",
        "lab/layers.py": "WIDTH = 1\n",
        "lab_sizes.py": "SIZE = 1\n",
        "lab/plots.py": "DPI = 1\n",
        "site-packages/lab_library.py": "VERSION = 1\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    importlib.import_module("lab.plots")
    model = importlib.import_module("lab.model").Model

    digests = [code_digest([model])]
    for name in ("lab/plots.py", "site-packages/lab_library.py", "lab/layers.py", "lab_sizes.py"):
        (tmp_path / name).write_text(files[name].replace("1", "2"))
        digests.append(code_digest([model]))
    assert digests[0] == digests[1] == digests[2]
    assert len(set(digests)) == 3
    assert code_digest(classes_in([BiCAModule(), BiCAModule().hparams, callbacks.Timer()])) is None
    assert Shrink in classes_in([{"objectives": {"mine": partial(Shrink)}}])


def test_a_file_that_a_model_trains_on_belongs_to_its_run(train, tmp_path, capsys):
    hints = tmp_path / "private-hints.json"
    hints.write_text("[1]")
    folder, _ = train(module=WithFile(hints, **tiny_arguments("bica")), max_steps=1)
    resume = ["fit", f"--ckpt_path={folder / 'checkpoints/last.ckpt'}"]
    hints.write_text("[2]")
    assert "is from a run with model.hints" in refused(resume, capsys)
    hints.write_text("[1]")
    main(resume)
    assert results(folder)["changes"].keys() == {"trainer.callbacks", "code"}  # the watcher is gone
    assert info(folder, "best-detect").provenance["recipe"]["model"]["hints"] == file_digest(hints)
    assert b"private-hints" not in (folder / "checkpoints/best-detect.ckpt").read_bytes()
