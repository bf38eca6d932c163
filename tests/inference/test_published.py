import json

import pytest
import torch
from tests.tiny import data_args, refused, results, run

import densecap3d
from densecap3d.checkpoints.published import _load, import_weights
from densecap3d.cli.main import main
from densecap3d.structures.inputs import Features

FIRST = "backbone_net.sa1.mlp_module.layer0.conv.weight"


@pytest.fixture
def edited(real_data, tmp_path):
    """Saves a published file again, with changes to its content."""

    def save(name, change):
        content = _load(real_data / "weights" / name)
        torch.save(change(content) or content, path := tmp_path / "edited.pth")
        return path

    return save


@pytest.fixture
def vocabulary(real_data):
    return real_data / "weights/ScanRefer_vocabulary.json"


def test_an_imported_captioner_is_validated_from_its_file_alone(real_data, vocabulary, tmp_path, capsys):
    out = tmp_path / "model.ckpt"
    command = [
        "import-weights",
        real_data / "weights/vote2cap_fixture.pth",
        "--out",
        out,
        "--vocabulary",
        vocabulary,
    ]
    main(list(map(str, command)))
    report = results(run(["validate", "--ckpt_path", out, *data_args(real_data, tmp_path)], tmp_path))
    assert (report["checkpoint"]["imported"], report["data"]["tokens"]) == ("Vote2Cap-DETR", "utterance")
    assert "exists already" in refused(command, capsys)


@pytest.mark.parametrize(
    ("channels", "features"),
    [
        (4, Features(False, False)),
        (7, Features(True, False)),
        (10, Features(True, True)),
        (132, Features(False, False, True)),
        (135, Features(False, True, True)),
    ],
)
def test_each_published_votenet_is_recognised_by_its_channels(edited, channels, features):
    path = edited("votenet_xyz.pth", lambda state: state.update({FIRST: torch.ones(64, channels, 1, 1)}))
    module = densecap3d.load(path).module
    assert (module.inputs.features, module.can_caption) == (features, False)


def test_the_base_model_of_a_multi_gpu_run_is_recognised(edited, vocabulary):
    def as_base(content):
        state = {
            k: v
            for k, v in content["model_state_dict"].items()
            if "relation" not in k and "src_embed" not in k
        }
        state["caption.model.src_embed.pe"] = torch.zeros(1, 5000, 128)
        state["caption.model.decoder.layers.0.sublayer.1.norm.b_2"] += 0.01
        return {"model_state_dict": {f"module.{name}": value for name, value in state.items()}}

    network = import_weights(edited("spacap3d_fixture.pth", as_base), vocabulary).info.settings["network"]
    assert (network["guide"], network["position"], network["relations"]) == ("late", "sinusoid", False)


def test_a_vote2cap_detector_needs_no_vocabulary(edited):
    def without_captioner(content):
        content["model"] = {
            name: value for name, value in content["model"].items() if name.startswith("detector.")
        }

    assert not import_weights(edited("vote2cap_fixture.pth", without_captioner)).info.captions


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        (
            "votenet_xyz.pth",
            lambda state: state.update({"proposal.proposal.6.bias": torch.ones(93)}),
            "mask VoteNet",
        ),
        (
            "votenet_xyz.pth",
            lambda state: state.update({"caption.map_feat.0.weight": torch.ones(1)}),
            "Scan2Cap",
        ),
        ("votenet_xyz.pth", lambda state: state.__delitem__("vgen.conv3.bias"), "output.bias is missing"),
        ("votenet_xyz.pth", lambda state: torch.nn.Linear(2, 2).state_dict(), "another network"),
        ("votenet_xyz.pth", lambda state: [1, 2], "another network"),
        ("vote2cap_fixture.pth", lambda content: None, "--vocabulary"),
    ],
)
def test_other_files_are_refused_by_name(edited, tmp_path, capsys, name, change, expected):
    message = refused(["import-weights", path := edited(name, change), "--out", tmp_path / "x.ckpt"], capsys)
    assert str(path) in message
    assert expected in message
    assert not (tmp_path / "x.ckpt").exists()


def test_a_vocabulary_of_another_size_is_refused(real_data, tmp_path):
    words = ["pad_", "unk", "sos", "eos", "chair"]
    (path := tmp_path / "words.json").write_text(
        json.dumps({"word2idx": {word: i for i, word in enumerate(words)}})
    )
    with pytest.raises(densecap3d.InputError, match=r"words\.json has 5 words, but .* 3433"):
        import_weights(real_data / "weights/spacap3d_fixture.pth", path)


@pytest.mark.parametrize("name", ["vote2cap_fixture.pth", "vote2cap_pp_fixture.pth"])
def test_a_file_without_its_args_gives_the_same_checkpoint(real_data, edited, name):
    stripped = edited(name, lambda content: {"model": content["model"]})
    words = real_data / "weights/ScanRefer_vocabulary.json"
    whole, bare = import_weights(real_data / "weights" / name, words), import_weights(stripped, words)
    assert (bare.info.model, bare.info.settings) == (whole.info.model, whole.info.settings)
    torch.testing.assert_close(bare.weights(), whole.weights(), rtol=0, atol=0)
