"""A Hugging Face language model as the captioner. These are tiny and random: nothing is downloaded."""

import shutil
import sys

import pytest
import torch
from tests.tiny import fit_args, logged, results, run, weights

import densecap3d
from densecap3d.models.captioner import Prompt
from densecap3d.models.pretrained import PretrainedCaptioner
from densecap3d.models.search import search
from densecap3d.text.vocabulary import EOS, PAD, Vocabulary

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
SIZES = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 2, "eos_token_id": 0, "bos_token_id": 0}
KINDS = {
    "gpt2": {"num_attention_heads": 2},
    "llama": {"num_attention_heads": 2, "intermediate_size": 16, "head_dim": 8},
    "mamba": {"state_size": 4},
}


def save_language_model(folder, kind):
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(
        ["this is a red chair . it is next to the table"] * 3, 300, special_tokens=["<end>"]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<end>"
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind], initializer_range=0.5)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_search_finds_what_teacher_forcing_scores(tmp_path, kind):
    captioner = PretrainedCaptioner(8, 0, str(save_language_model(tmp_path, kind)), length=5)
    captioner.setup(Vocabulary(), None)
    prompt = Prompt(torch.randn(3, 1, 8), torch.randn(3, 4, 8))
    captions, objects = torch.randint(5, 300, (3, 2, 3)), torch.arange(3)
    decoding, parents = captioner.eval().begin(prompt, 2, forks=True), torch.tensor([[1, 0]])
    for step in range(2):
        decoding.extend(captions[objects, :, step], parents.expand(len(objects), -1))
        captions[..., :step] = captions[..., :step].flip(1)
        decoding.keep(torch.arange(1, len(objects)))
        objects = objects[1:]
    captions[:, 0, 2] = EOS
    found = decoding.log_probs.gather(2, captions[objects, :, 2:])[..., 0]
    torch.testing.assert_close(
        found, captioner.log_probs(prompt, captions)[objects, :, 2], atol=1e-4, rtol=1e-4
    )
    beams = search(captioner, prompt, 3, 3)
    means = captioner.log_probs(prompt, beams).sum(-1) / (beams != PAD).sum(-1)
    assert (means.diff() < 0).all()

    words = ["a", "grün", "<end>", "chair", "."]
    assert captioner.tokenizer.decode([*captioner.tokenizer.encode(words), EOS, 9]) == " ".join(words)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_search_reads_each_word_once(tmp_path, kind):
    captioner, lengths = PretrainedCaptioner(8, 0, str(save_language_model(tmp_path, kind)), length=5), []
    captioner.setup(Vocabulary(), None)
    captioner.language_model.register_forward_pre_hook(
        lambda _, args, kwargs: lengths.append(kwargs["inputs_embeds"].shape[1]), with_kwargs=True
    )
    search(captioner.eval(), Prompt(torch.randn(3, 1, 8), torch.randn(3, 4, 8)), 3, 3)
    assert lengths == [9, 1, 1, 1, 1]


@pytest.mark.parametrize("tune", [False, True])
def test_it_trains_through_all_phases_and_its_checkpoint_needs_nothing_else(rooms, tmp_path, tune):
    folder = save_language_model(tmp_path / "private" / "tiny-lm", "gpt2")
    args = [*fit_args("bica", rooms, tmp_path), "--config=gpt2.yaml", f"--model.captioner.name={folder}"]
    stopped = run(
        [*args, f"--model.captioner.tune={tune}", "--model.captioner.length=8", "--trainer.max_steps=6"],
        tmp_path,
    )
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(folder).transformer.h[0].mlp.c_fc.weight
    shutil.rmtree(folder)
    trained = run(
        ["fit", "--ckpt_path", stopped / "checkpoints/last.ckpt", "--trainer.accelerator=cpu"], tmp_path
    )

    assert results(trained)["finished"]
    assert f"name: {folder}\n" in (trained / "config.yaml").read_text()
    assert logged(trained, "scst/reward")
    assert (
        torch.equal(
            weights(trained)["network.decoder.language_model.transformer.h.0.mlp.c_fc.weight"], pretrained
        )
        != tune
    )
    best = trained / "checkpoints/best-scst.ckpt"
    assert b"private" not in best.read_bytes()
    model = densecap3d.load(best)
    with model.running():
        located, _ = model.module.propose(model.prepare(min((rooms / "scannet/scans").iterdir())).points)
        assert all(model.module.caption(located, [range(3)])[0])


def test_a_missing_extra_or_model_is_named(tmp_path, monkeypatch):
    with pytest.raises(densecap3d.InputError, match=f"cannot load {tmp_path}"):
        PretrainedCaptioner(8, 0, str(tmp_path)).setup(Vocabulary(), None)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(densecap3d.InputError, match="the extra `transformers`"):
        PretrainedCaptioner(8, 0).setup(Vocabulary(), None)
