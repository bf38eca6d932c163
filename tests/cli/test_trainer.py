import json
import os
import shutil
import zipfile

import h5py
import numpy as np
import pytest
import torch
from tests.data.folders import write_real_folder
from tests.tiny import data_args, epoch_args, fit_args, launch, logged, refused, results, run, weights

from densecap3d.cli.configs import SHIPPED, expand
from densecap3d.cli.main import main
from densecap3d.cli.trainer import CLI
from densecap3d.structures.classes import CLASSES

SCORES = [
    f"{name}@{iou}"
    for name in ("cider", "bleu4", "meteor", "rouge", "map", "ar", "matched")
    for iou in (0.25, 0.5)
]
CONFIGS = sorted(
    str(path.relative_to(SHIPPED)) for path in SHIPPED.rglob("*.yaml") if "sweeps" not in path.parts
)
CONFIGS = [name for name in CONFIGS if name not in ("wandb.yaml", "compile.yaml", "gpt2.yaml")]


@pytest.fixture(scope="module")
def trained(rooms, tmp_path_factory):
    """A run that is long enough to match some objects."""
    folder = tmp_path_factory.mktemp("trained")
    args = [
        *fit_args("bica-fast", rooms, folder, (60, 15, 1), "bica-demo"),
        "--evaluation.blind_control=false",
    ]
    rates = "--schedule.detect.lr=1e-2", "--schedule.mle.lr=1e-2"
    return run([*args, *rates, "--model.loss.background=0.01"], folder)


def test_a_run_has_its_files_and_says_how_it_was_made(trained):
    names = {str(path.relative_to(trained)) for path in trained.rglob("[!.]*.*")}
    checkpoints = {f"checkpoints/{name}.ckpt" for name in ("last", "best-detect", "best-mle", "best-scst")}
    assert names == {
        "config.yaml",
        "metrics.csv",
        "results.json",
        "results.evidence.csv",
        "latest.evidence.csv",
        *checkpoints,
    }
    report = results(trained)
    assert report.keys() >= {*SCORES, "versions", "last"}
    assert (report["protocol"], report["seed"], report["data"]["tokens"]) == ("vote2cap", 0, "utterance")
    assert report["data"]["fingerprint"]
    assert report["config"]["schedule"]["mle"]["lr"] == 1e-2
    assert report["checkpoint"]["file"] == "checkpoints/best-scst.ckpt"
    assert "cider@0.5" in report["checkpoint"]["chosen_by"]
    assert logged(trained, "val/rouge@0.25")[-1] == report["rouge@0.25"]


def test_the_saved_config_runs_again_into_a_new_folder(rooms, tmp_path):
    first = run(fit_args("spacap3d", rooms, tmp_path), tmp_path)
    second = run(["fit", "--config", first / "config.yaml"], tmp_path)
    assert (first.name, second.name) == ("run-001", "run-002")
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


@pytest.mark.parametrize("command", ["validate", "test"])
def test_a_checkpoint_alone_gives_the_scores_of_its_run(trained, tmp_path, command):
    args = [command, "--ckpt_path", trained / "checkpoints/best-scst.ckpt", "--trainer.accelerator=cpu"]
    again = results(run([*args, "--trainer.default_root_dir", tmp_path / "runs"], tmp_path))
    assert {name: again[name] for name in SCORES} == {name: results(trained)[name] for name in SCORES}
    assert again["checkpoint"]["chosen_by"] == results(trained)["checkpoint"]["chosen_by"]


def test_scores_do_not_depend_on_processes_batches_or_workers(trained, tmp_path):
    main(["synth", str(tmp_path / "rooms"), "--scenes=40"])  # five validation rooms
    args = [
        "validate",
        "--ckpt_path",
        trained / "checkpoints/best-mle.ckpt",
        *data_args(tmp_path / "rooms", tmp_path),
    ]
    alone = results(run(args, tmp_path))
    assert alone["scenes"] == 5
    assert alone["cider@0.25"] > 0
    others = [results(run([*args, "--data.eval_batch_size=2", "--data.workers=2"], tmp_path))]
    done = launch([*args, "--trainer.devices=2", "--trainer.strategy=ddp", "--data.eval_batch_size=1"])
    assert done.returncode == 0, done.stderr
    for other in (*others, results(tmp_path / "runs/run-003")):
        assert [other[name] for name in SCORES] == pytest.approx([alone[name] for name in SCORES], abs=1e-9)


def test_several_seeds_give_mean_and_spread_and_flags_beat_the_checkpoint(trained, rooms, tmp_path):
    args = ["validate", "--ckpt_path", trained / "checkpoints/best-scst.ckpt", *data_args(rooms, tmp_path)]
    report = results(
        run([*args, "--data.eval_seeds=3", "--evaluation.protocol=strict", "--model.points=600"], tmp_path)
    )
    each = [seed["map@0.25"] for seed in report["per_seed"]]
    assert len(set(each)) == 3
    assert (report["map@0.25"], report["spread"]["map@0.25"]) == pytest.approx(
        (np.mean(each), np.std(each, ddof=1))
    )
    assert (report["protocol"], report["config"]["model"]["points"]) == ("strict", 600)


def test_a_detection_checkpoint_gets_no_caption_scores(trained, rooms, tmp_path):
    args = ["validate", "--ckpt_path", trained / "checkpoints/best-detect.ckpt", *data_args(rooms, tmp_path)]
    report = results(run(args, tmp_path))
    assert "cider@0.5" not in report
    assert report["map@0.25"] == results(trained)["phases"]["detect"]["map@0.25"]


def test_predict_writes_a_submission_for_unlabelled_scans(trained, rooms, tmp_path):
    scan = min((rooms / "scannet/scans").iterdir())
    test_scan = tmp_path / "scannet/scans_test/scene0707_00"
    test_scan.mkdir(parents=True)
    shutil.copy(next(scan.glob("*.ply")), test_scan / "scene0707_00_vh_clean_2.ply")
    args = ["predict", "--ckpt_path", trained / "checkpoints/last.ckpt", *data_args(rooms, tmp_path)]
    with zipfile.ZipFile(
        run([*args, f"--data.scans={tmp_path / 'scannet'}"], tmp_path) / "submission.zip"
    ) as archive:
        ((name, entries),) = json.loads(archive.read("pred.json")).items()
    assert name == "scene0707_00"
    assert entries[0].keys() == {"caption", "box", "sem_prob", "obj_prob"}


def test_init_from_takes_the_weights_and_only_the_detector_if_asked(trained, rooms, tmp_path, capsys):
    source = weights(trained, "best-mle")
    args = [
        *fit_args("bica-fast", rooms, tmp_path, (0, 0, 1), "bica-demo"),
        "--model.init_from",
        trained / "checkpoints/best-mle.ckpt",
    ]
    still = "--schedule.scst.lr=0", "--schedule.scst.frozen=[detector, context, prompter]"
    torch.testing.assert_close(weights(run([*args, *still], tmp_path)), source, rtol=0, atol=0)
    other = [*args, "--model.network.context=none", *epoch_args(0, 1, 0), "--schedule.mle.frozen=[detector]"]
    assert "best-mle.ckpt has another prompter" in refused(other, capsys)
    started = weights(run([*other, "--model.init_captions=false"], tmp_path))
    assert all(torch.equal(value, source[name]) for name, value in started.items() if ".detector." in name)


def test_a_resumed_run_takes_new_flags(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "runs/run-001")
    flags = ["--schedule.scst.epochs=2", "--schedule.scst.lr=3e-6", "--trainer.accelerator=cpu"]
    run(["fit", "--ckpt_path", folder / "checkpoints/last.ckpt", *flags], tmp_path)
    assert logged(folder, "lr/decoder")[-2:] == [1e-5, 3e-6]


@pytest.mark.parametrize("name", CONFIGS)
def test_every_shipped_config_takes_a_step_in_each_phase(name, rooms, tmp_path):
    model = next((model for model in ("spacap3d", "vote2cap-pp", "boxes") if model in name), "bica")
    epochs = (int(model != "boxes"), 1, 1)
    args = [*fit_args(model, rooms, tmp_path, epochs, name), "--trainer.limit_train_batches=1"]
    extra = ["--schedule.extra.distill.epochs=1"] if name == "boxes.yaml" else []
    phases = results(run([*args, *extra], tmp_path))["phases"]
    assert [phase["checkpoint"]["step"] for phase in phases.values()] == [1, 2, 3][: sum(epochs) + len(extra)]


def test_a_config_builds_on_each_of_several_bases_once_wherever_it_lies(tmp_path):
    for config in ("small/plans-fast", shutil.copytree(SHIPPED, tmp_path / "copy") / "small/plans-fast.yaml"):
        names = [arg.path.name for arg in expand(["--config=bica", f"--config={config}"])]
        assert names == ["bica.yaml", "bica-fast.yaml", "rooms.yaml", "plans.yaml", "plans-fast.yaml"]


def test_a_detector_with_other_heads_is_refused_with_the_settings_that_fit(rooms, tmp_path, capsys):
    paper = fit_args("bica", rooms, tmp_path, (1, 0, 0))
    start = f"--model.init_from={run(paper, tmp_path) / 'checkpoints/best-detect.ckpt'}"
    assert "has another detector" in refused([*paper, start, "--model.network.detector.sizes=log"], capsys)
    fast = [*fit_args("bica", rooms, tmp_path, (0, 1, 0), "bica-fast"), start]
    remedy = refused(fast, capsys).split(" set ")[1].replace(" and ", " ").split()
    assert list(results(run([*fast, *remedy], tmp_path))["phases"]) == ["mle"]


@pytest.mark.parametrize(
    ("paper", "fast"),
    [("bica", "bica-fast"), ("small/rooms", "bica-demo")],
)
def test_a_fast_recipe_takes_half_the_steps_of_each_phase(paper, fast):
    paper, fast = (CLI("fit", expand(["--config", name])).config["schedule"] for name in (paper, fast))
    for phase in ("detect", "mle", "scst"):
        assert (2 * fast[phase].epochs, fast[phase].batch_size) == (
            paper[phase].epochs,
            paper[phase].batch_size,
        )


def test_configs_with_one_base_combine():
    cli = CLI(
        "fit", expand(["--config", "bica-demo", "--config", "ablations/bica-knn", "--schedule.clip", "None"])
    )
    assert (cli.model.config.context, cli.model.config.detector.width) == ("knn", 64)
    assert (cli.config["schedule.detect.batch_size"], cli.config["schedule.clip"]) == (2, None)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--config", "nonesuch.yaml"], "there is no config nonesuch.yaml"),
        (["--config", "bica.yaml"], "make demo"),
        (["--config", "bica.yaml", "--schedule.mle.lr=fast"], "schedule.mle.lr"),
        (["--config", "bica.yaml", "--schedule.mle.epochs=-1"], "cannot be negative"),
        (["--config", "bica.yaml", "--model.network.detector.width=30"], "the width, 30"),
        (["--config", "bica.yaml", "--nonesuch=1"], "--nonesuch"),
        (["--config", "bica.yaml", *epoch_args(0, 0, 0)], "no phase has any epochs"),
        (["--config", "bica.yaml", "--ckpt_path=nonesuch.ckpt"], "nonesuch.ckpt"),
        (["--config", "bica.yaml", "--model.network.detector.heads=0"], "error: heads must be above 0"),
        (["--config", "bica.yaml", "--model.network.detector.dropout=1"], "dropout must be from 0"),
        (["--config", "bica.yaml", "--model.network.detector.foreground=2"], "foreground must be from 0"),
        (["--config", "bica.yaml", "--model.loss.overlap=-1"], "overlap must be from 0"),
        (["--config", "bica.yaml", "--schedule.mle.hold=1"], "hold must be from 0"),
        (["--config", "bica-fast.yaml", "--schedule.decoupled=false"], "muon has no L2 penalty"),
        (["--config", "bica.yaml", "--schedule.clip=0"], "clip must be above 0"),
        (["--config", "bica.yaml", "--trainer.gradient_clip_val=1"], "set schedule.clip"),
        (["--config", "bica.yaml", "--trainer.precision=bf16-true"], "use a mixed one"),
        ([], "needs a --config"),
    ],
)
def test_mistakes_get_one_message_and_leave_no_run(args, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert expected in refused(["fit", *args], capsys)
    assert not list(tmp_path.glob("runs/*"))


def test_checkpoints_that_do_not_suit_the_command_are_named(trained, rooms, tmp_path, capsys):
    last, best = trained / "checkpoints/last.ckpt", trained / "checkpoints/best-mle.ckpt"
    for option in ("--ckpt_path", "--model.init_from"):
        message = refused([*fit_args("spacap3d", rooms, tmp_path), option, last], capsys)
        assert f"{last} holds a BiCAModule, not a SpaCap3DModule" in message
    assert f"{best} cannot resume" in refused(
        [*fit_args("bica", rooms, tmp_path), "--ckpt_path", best], capsys
    )
    assert f"{best} was trained on" in refused(
        ["validate", "--ckpt_path", best, "--model.features.color=false"], capsys
    )
    frozen = [*fit_args("bica", rooms, tmp_path), "--schedule.detect.frozen=[detector]"]
    assert "nothing to train" in refused(frozen, capsys)
    assert "needs weights" in refused(["validate", "--config", "bica"], capsys)
    assert "trained caption head" in refused(fit_args("bica", rooms, tmp_path, (1, 0, 1)), capsys)


def test_prepare_builds_the_cache_that_fit_reads(rooms, tmp_path):
    main(["prepare", *fit_args("bica", rooms, tmp_path)[1:]])
    shards = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.h5")}
    assert len(shards) == 12
    assert not (tmp_path / "runs").exists()
    run(fit_args("bica", rooms, tmp_path, (1, 0, 0)), tmp_path)
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.h5")} == shards


def test_full_size_bica_trains_on_real_scans(real_data, tmp_path):
    report = results(
        run(["fit", "--config=bica.yaml", *data_args(real_data, tmp_path), *epoch_args(1, 1, 1)], tmp_path)
    )
    assert (report["objects"], list(report["phases"])) == (10, ["detect", "mle", "scst"])


def test_full_size_spacap3d_starts_from_a_published_detector(real_data, tmp_path):
    args = ["fit", "--config=spacap3d.yaml", *data_args(real_data, tmp_path), *epoch_args(0, 1, 0)]
    report = results(run([*args, "--model.init_from", real_data / "weights/votenet_xyz.pth"], tmp_path))
    assert (report["protocol"], report["config"]["model"]["features"]["color"]) == ("scan2cap", False)
    assert report["ar@0.25"] > 30


def test_arrays_multiview_features_and_nr3d_train(real_data, rooms, tmp_path):
    with h5py.File(tmp_path / "enet.hdf5", "w") as file:
        xyz = np.load(real_data / "scannet_data/scene0000_00_vert.npy")[:, :3]
        file["scene0000_00"] = np.sin(xyz @ np.random.default_rng(0).random((3, 128))).astype(np.float32)
    arrays = [f"--data.scans={real_data / 'scannet_data'}", f"--data.multiview={tmp_path / 'enet.hdf5'}"]
    captions = f"--data.annotations={real_data / 'scanrefer/ScanRefer_filtered_train.json'}"
    folder = run(
        [*fit_args("bica", rooms, tmp_path), *arrays, captions, "--model.features.multiview=true"], tmp_path
    )
    assert (
        weights(folder, "best-scst")["network.detector.backbone.tokenizer.mlp.linears.0.weight"].shape[1]
        == 138
    )
    nr3d = run([*fit_args("bica", rooms, tmp_path), f"--data.annotations={rooms / 'nr3d.csv'}"], tmp_path)
    assert results(nr3d)["objects"] > 0


def test_a_shard_that_a_worker_finds_damaged_is_named(rooms, tmp_path, capsys):
    args = fit_args("bica", rooms, tmp_path, (1, 0, 0))
    main(["prepare", *args[1:]])
    shard = min((tmp_path / "cache").rglob("*.h5"))
    before, content = shard.stat(), bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert str(shard) in refused([*args, "--data.workers=1"], capsys)


def test_without_validation_captions_the_boxes_are_still_scored(real_data, rooms, tmp_path):
    data = (
        f"--data.scans={real_data / 'scannet'}",
        f"--data.annotations={real_data / 'captions/nr3d_1000.csv'}",
    )
    report = results(run([*fit_args("bica", rooms, tmp_path), *data], tmp_path))
    assert (report["checkpoint"]["phase"], report["scenes"], report["cider@0.5"]) == ("scst", 1, None)
    assert "no described objects" in report["missing"]["cider@0.5"]
    assert report["map@0.5"] >= 0


def test_predict_refuses_a_detector_and_limited_seeds_are_scored(trained, rooms, tmp_path, capsys):
    args = ["--ckpt_path", trained / "checkpoints/best-detect.ckpt", *data_args(rooms, tmp_path)]
    assert "weights are a detector's" in refused(["predict", *args], capsys)
    limited = "--data.eval_seeds=2", "--data.eval_batch_size=1", "--trainer.limit_val_batches=3"
    assert results(run(["validate", *args, *limited], tmp_path))["scenes"] == 2
    assert "evaluation.cut is for predict" in refused(["validate", *args, "--evaluation.cut=0.5"], capsys)
    assert "needs weights: give --ckpt_path" in refused(["validate"], capsys)
    assert "\x1b" not in refused(["validate", "--ckpt_path=\x1b[2J.ckpt"], capsys)


def test_real_scans_train_with_scannet200_and_with_a_labs_own_labels(real_data, tmp_path):
    args = [
        "fit",
        "--config=bica.yaml",
        *data_args(real_data, tmp_path),
        *epoch_args(1, 1, 0),
        "--model.points=4096",
    ]
    report = results(run([*args, "--data.classes=scannet200"], tmp_path))
    assert len(report["data"]["classes"]) == 198
    assert report["class_ap"]["ap@0.25"].keys() - set(CLASSES)
    write_real_folder(real_data, tmp_path / "lab")
    args = [arg for arg in fit_args("bica", real_data, tmp_path) if "data.annotations" not in arg]
    report = results(run([*args, f"--data.scans={tmp_path / 'lab'}"], tmp_path))
    assert len(report["data"]["classes"]) == 5
    assert set() < report["class_ap"]["ap@0.25"].keys() <= set(report["data"]["classes"])
