"""A run owns one folder, resumes as the same run, and records what really ran."""

import json
import shutil
import sys

import pytest
import torch
import yaml
from filelock import FileLock
from tests.tiny import data_args, fit, fit_args, logged, refused, results, run, tiny_module, weights

from densecap3d.cli.main import main
from densecap3d.cli.trainer import parse
from densecap3d.data.rooms.write import write_rooms
from densecap3d.structures.dotted import flatten
from densecap3d.training.phases import Phase
from densecap3d.training.schedule import Schedule

ANEW = "--model.init_from"


@pytest.fixture(scope="module")
def stopped_once(rooms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    return run([*fit_args("bica", rooms, folder, (1, 2, 1)), "--trainer.max_steps=6"], folder)


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A run that stands in the middle of its first MLE epoch."""
    return shutil.copytree(stopped_once, tmp_path / "runs/run-001")


def resume(folder, *flags):
    quiet = (
        "--trainer.accelerator=cpu",
        "--trainer.enable_progress_bar=false",
        "--trainer.enable_model_summary=false",
    )
    return ["fit", f"--ckpt_path={folder / 'checkpoints/last.ckpt'}", *quiet, *flags]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*.*")}


def test_a_run_that_met_a_limit_says_that_it_is_unfinished(rooms, tmp_path, caplog):
    folder = run([*fit_args("bica", rooms, tmp_path, (3, 1, 0)), "--trainer.max_epochs=2"], tmp_path)
    assert "unfinished: it stopped in detect, after 2 of its 3 epochs" in caplog.text
    assert f"--ckpt_path {folder / 'checkpoints/last.ckpt'}" in caplog.text
    assert "Results are in" not in caplog.text
    assert (results(folder)["finished"], results(folder)["epochs"]) == (False, {"detect": 2})


def test_a_run_adopts_only_the_folder_that_it_made(stopped, tmp_path, monkeypatch):
    own = tmp_path / "own"
    (own / "checkpoints").mkdir(parents=True)
    shutil.copy(stopped / "checkpoints/last.ckpt", own / "checkpoints")
    shutil.copy(stopped / "config.yaml", own)
    (own / "results.json").write_text("mine")
    (own / "checkpoints/best-scst.ckpt").write_text("another model's")
    monkeypatch.chdir(own)
    before = contents(own)
    main(resume(own))
    assert {path: text for path, text in contents(own).items() if "runs" not in path.parts} == before
    assert results(own / "runs/run-001")["finished"]


def test_a_moved_checkpoint_brings_the_evidence_of_its_best_weights(stopped, tmp_path):
    main(resume(stopped))
    moved = shutil.copy(stopped / "checkpoints/last.ckpt", tmp_path)
    new = run(
        [*resume(stopped, f"--trainer.default_root_dir={stopped.parent}"), f"--ckpt_path={moved}"], tmp_path
    )
    assert new != stopped
    assert (new / "results.evidence.csv").read_bytes() == (stopped / "results.evidence.csv").read_bytes()


def test_a_folder_in_use_is_refused(stopped, capsys):
    before = contents(stopped)
    with FileLock(stopped / ".lock"):
        assert f"another process is running in {stopped}" in refused(resume(stopped), capsys)
    assert contents(stopped) == before


def test_other_data_is_refused_and_moved_data_is_not(stopped, rooms, tmp_path, capsys):
    write_rooms(tmp_path / "other", 12, 1)
    moved, before = shutil.copytree(rooms, tmp_path / "moved"), contents(stopped)
    assert ANEW in refused(resume(stopped, *data_args(tmp_path / "other", tmp_path)), capsys)
    records = json.loads((path := moved / "scanrefer/ScanRefer_filtered_val.json").read_text())
    path.write_text(json.dumps(records[1:]))
    assert "other scans, captions" in refused(resume(stopped, *data_args(moved, tmp_path)), capsys)
    assert contents(stopped) == before
    path.write_text(json.dumps(records))
    assert results(run(resume(stopped, *data_args(moved, tmp_path)), tmp_path))["finished"]


def test_the_checkpoint_alone_restores_the_trainers_recipe(rooms, tmp_path):
    average = (
        "--trainer.callbacks=lightning.pytorch.callbacks.EMAWeightAveraging",
        "--trainer.callbacks.decay=0.5",
    )
    args = [*fit_args("bica", rooms, tmp_path, (2, 1, 0)), "--trainer.accumulate_grad_batches=2", *average]
    unbroken, folder = run(args, tmp_path), run([*args, "--trainer.max_steps=3"], tmp_path)
    main(resume(folder))
    torch.testing.assert_close(weights(folder), weights(unbroken), rtol=0, atol=0)
    assert yaml.safe_load((folder / "config.yaml").read_text())["trainer"]["accumulate_grad_batches"] == 2
    assert results(folder)["changes"] == {}


def test_a_finished_run_takes_no_change_that_would_not_run(stopped, capsys):
    main(resume(stopped))
    before = contents(stopped)
    for flag in (
        "--schedule.mle.epochs=50",
        "--seed_everything=7",
        "--schedule.scst.lr=1",
        "--schedule.clip=5",
    ):
        assert flag[2:].partition("=")[0] in refused(resume(stopped, flag), capsys)
    assert contents(stopped) == before


def test_a_checkpoint_that_lightning_left_for_slurm_is_not_resumed(stopped, rooms, tmp_path, monkeypatch):
    shutil.copy(stopped / "checkpoints/last.ckpt", tmp_path / "runs/hpc_ckpt_1.ckpt")
    for name, value in {
        "NTASKS": "1",
        "JOB_NAME": "job",
        "PROCID": "0",
        "LOCALID": "0",
        "NODEID": "0",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    new = run(fit_args("bica", rooms, tmp_path, (1, 0, 0)), tmp_path)
    assert results(new)["checkpoint"]["step"] == 4


def test_shared_weights_hold_no_paths_and_no_checkpoint_has_one_created(rooms, tmp_path, monkeypatch):
    sender = tmp_path / "sender"
    first = run(fit_args("bica", rooms, sender, (1, 0, 0)), sender)
    args = [*fit_args("bica", rooms, sender, (0, 1, 0)), ANEW, first / "checkpoints/best-detect.ckpt"]
    args += ["--trainer.callbacks+=ModelCheckpoint", f"--trainer.callbacks.dirpath={sender / 'more'}"]
    folder = run([*args, "--trainer.max_steps=1"], sender)
    main(resume(folder, f"--data.cache={sender / 'moved'}"))  # so the recorded changes hold paths too
    assert str(tmp_path.parent).encode() not in (folder / "checkpoints/best-mle.ckpt").read_bytes()
    copy = shutil.copytree(folder, tmp_path / "receiver/run-001")
    shutil.rmtree(sender)
    monkeypatch.chdir(copy.parent)
    for name in ("best-mle", "last"):
        main(["validate", f"--ckpt_path={copy}/checkpoints/{name}.ckpt", "--trainer.accelerator=cpu"])
    assert not sender.exists()
    assert results(copy.parent / "runs/run-001")["map@0.25"] == results(copy)["map@0.25"]


# Every setting of `fit`, changed on resume.

OTHER_VALUES = {
    "model.class_path": "densecap3d.training.SpaCap3DModule",
    "model.features": {"color": False},
    "model.init_from": "other.ckpt",
    "model.backbone": "densecap3d.models.votenet.PointNet2",
    "model.detector": "densecap3d.models.votenet.VoteNet",
    "model.captioner": "densecap3d.models.pretrained.PretrainedCaptioner",
    "model.detection_loss": "densecap3d.objectives.SetLoss",
    "model.objectives": {"more": "tests.training.extras.Shrink"},
    "data.source": {
        "class_path": "tests.data.npz_rooms.NpzRooms",
        "init_args": {"root": "x", "classes": ["a"]},
    },
    "data.classes": ["chair", "others"],
    "schedule.extra": {"more": {"epochs": 1}},
    "schedule.order": ["detect", "mle", "scst"],
    "trainer.precision": "bf16-mixed",
    "trainer.callbacks": [{"class_path": "lightning.pytorch.callbacks.LearningRateMonitor"}],
    "trainer.limit_train_batches": 3,
    "evaluation.protocol": "strict",
    "evaluation.boxes": "truth",
    "evaluation.decoding": "greedy",
    "model.decoding": "consensus",
    "evaluation.cut": 0.5,
    "compile.backend": "eager",
    **{"width": 20, "heads": 1, "sample": "tokens", "sizes": "log", "context": "knn", "token_widths": [4]},
    **{"encoder_radii": [1, 2], "tokens": "given", "predict_split": "val", "multiview": "x.hdf5", "beams": 3},
    **{
        "drops": [0.5],
        "frozen": ["detector"],
        "captions": "all",
        "objectives": ["caption"],
        "keep": "ar@0.5",
    },
    **{
        "optimizer": "muon",
        "final_lr": 1e-5,
        "detector_lr": 1e-5,
        "limit_val_batches": 1,
        "log_every_n_steps": 1,
    },
    **{"deterministic": False, "benchmark": False, "workers": 1, "overfit_batches": 1.0, "overlap": 0.5},
    "reload_dataloaders_every_n_epochs": 2,
}
OF_THE_SITTING = {
    *("accelerator", "strategy", "logger", "fast_dev_run", "max_epochs", "max_steps", "max_time", "profiler"),
    *(
        "limit_test_batches",
        "limit_predict_batches",
        "num_sanity_val_steps",
        "enable_checkpointing",
        "plugins",
    ),
    *("enable_progress_bar", "enable_model_summary", "inference_mode", "use_distributed_sampler"),
    *("detect_anomaly", "default_root_dir", "enable_autolog_hparams"),
}
"""A checkpoint does not hold these, so each command has its own. test_lightning.py shows their effects."""
TRIED_ELSEWHERE = (
    "data.scans",
    "data.annotations",
    "data.cache",
    "trainer.devices",
    "trainer.num_nodes",
    "ckpt_path",
)
TRIED_ELSEWHERE += ("compile.enabled", "evaluation.meteor")


def flag(name, value):
    return f"--{name.removesuffix('.class_path')}={value if isinstance(value, str) else json.dumps(value)}"


def other_value(name, value):
    for key in (name, name.rpartition(".")[2]):
        if key in OTHER_VALUES:
            return OTHER_VALUES[key]
    if value is None:
        return 2
    return not value if isinstance(value, bool) else value + 1 if isinstance(value, int) else value + 0.125


def test_every_setting_that_is_changed_on_resume_is_recorded_or_refused(stopped, capsys, monkeypatch):
    class Accepted(Exception):
        pass

    def accept(*_):
        raise Accepted

    settings, accepted = flatten(yaml.safe_load((stopped / "config.yaml").read_text())), {}
    with monkeypatch.context() as patch:
        patch.setattr("densecap3d.training.record.Record.on_fit_start", accept)
        for name, value in settings.items():
            if (
                name.startswith("wandb.")
                or name in TRIED_ELSEWHERE
                or name.removeprefix("trainer.") in OF_THE_SITTING
            ):
                continue
            try:
                message = refused(resume(stopped, flag(name, other := other_value(name, value))), capsys)
                assert (
                    "last.ckpt" in message
                    or name.rpartition(".")[2] in message.lower()
                    or name.startswith("data.")
                ), name
                assert "Parser key" not in message, name
            except Accepted:
                accepted[name] = other
    assert not [name for name in accepted if name.startswith(("seed", "model.network", "schedule.detect"))]
    assert not {f"schedule.mle.{name}" for name in ("keep", "optimizer", "objectives")} & accepted.keys()
    assert {
        "schedule.scst.keep",
        "schedule.mle.lr",
        "schedule.scst.batch_size",
        "model.loss.vote",
        "scst.beams",
    } < accepted.keys()

    # The record is read off the objects that run, so what it holds has reached them.
    del accepted["schedule.scst.optimizer"]  # which cannot go with `decoupled: false`
    accepted["schedule.scst.objectives"] = ["scst", "caption"]  # or `scst.beams` would be refused
    accepted["schedule.order"] = [*accepted["schedule.order"], "more"]
    agreeing = {  # or `model.loss` would be refused
        name.replace("model.loss.", "model.detection_loss.weights."): value
        for name, value in accepted.items()
        if name.startswith("model.loss.")
    }
    main(resume(stopped, *(flag(name, value) for name, value in (accepted | agreeing).items())))
    report = results(stopped)
    recorded = {name: change for name, (change,) in report["changes"].items()}
    for name, value in accepted.items():
        if isinstance(value, dict) or name in ("trainer.callbacks", "model.detection_loss"):
            assert any(setting.startswith(name) for setting in recorded), name
        else:
            assert (recorded[name]["to"], recorded[name]["step"]) == (value, 6), name
    assert report["epochs"] == {"detect": 1, "mle": 3, "scst": 2, "more": 1}
    assert logged(stopped, "lr/decoder")[-1] == 1e-4  # the added phase's


def test_a_phase_cannot_be_shortened_to_end_without_a_validation(rooms, tmp_path, capsys):
    folder = run([*fit_args("bica", rooms, tmp_path, (3, 0, 0)), "--trainer.max_epochs=1"], tmp_path)
    assert "needs 2 epochs" in refused(resume(folder, "--schedule.detect.epochs=1"), capsys)
    assert "has no caption parts" in refused(resume(folder, "--schedule.mle.epochs=1"), capsys)


def test_resuming_keeps_in_the_config_what_the_run_started_from(stopped, rooms, tmp_path):
    start = stopped / "checkpoints/best-detect.ckpt"
    flags = f"--model.init_from={start}", "--trainer.max_steps=2"
    main(resume(folder := run([*fit_args("bica", rooms, tmp_path, (0, 1, 0)), *flags], tmp_path)))
    assert yaml.safe_load((folder / "config.yaml").read_text())["model"]["init_args"]["init_from"] == str(
        start
    )


def test_the_first_command_resumes_with_the_callbacks_that_it_adds(rooms, tmp_path):
    args = fit_args("bica", rooms, tmp_path, (1, 0, 0))
    args += ["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val/map@0.5"]
    args += ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.train_time_interval=0:30:00"]
    folder = run([*args, "--trainer.max_steps=1"], tmp_path)
    main(resume(folder, "--trainer.max_steps=2"))
    run([*args, f"--ckpt_path={folder / 'checkpoints/last.ckpt'}"], tmp_path)
    assert (results(folder)["finished"], len(results(folder)["config"]["trainer"]["callbacks"])) == (True, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ckpt=last.ckpt"], "--ckpt"),
        (["--ckpt_path="], "is empty"),
        (["--base=gpt2"], "--config"),
        (["--model.init_captions=false"], "without model.init_from"),
        (["--model.loss.vote=30", "--model.detection_loss=densecap3d.objectives.SetLoss"], "model.loss.vote"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(rooms, tmp_path, capsys, flags, message):
    assert message in refused([*fit_args("bica", rooms, tmp_path), *flags], capsys)


def test_a_printed_config_keeps_its_uploads_and_imports_what_it_names(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--config=bica", "--wandb.captions=100", "--print_config"])
    (tmp_path / "imported_by_a_config.py").touch()
    printed = yaml.safe_load(text := capsys.readouterr().out)
    assert printed["import"] is None
    text = text.replace("import: null", f"import: {tmp_path / 'imported_by_a_config.py'}")
    (tmp_path / "printed.yaml").write_text(text)
    assert parse("fit", [f"--config={tmp_path / 'printed.yaml'}"]).config["wandb.captions"] == 100
    assert "imported_by_a_config" in sys.modules


def test_a_run_from_python_is_validated_on_its_own_data_and_with_a_blind_control(rooms, tmp_path):
    folder = fit(tiny_module("bica"), rooms, tmp_path / "runs", Schedule(mle=Phase(1, 10)))
    flags = f"--trainer.default_root_dir={folder.parent}", "--evaluation.blind_control=true"
    again = results(
        run(["validate", f"--ckpt_path={folder / 'checkpoints/best-mle.ckpt'}", *flags], tmp_path)
    )
    assert again["data_fingerprint"] == results(folder)["data_fingerprint"]
    assert "cider@0.5" in again["blind_control"]
