import random

import numpy as np
import pytest
import torch

from densecap3d.metrics import (
    Bleu4,
    Cider,
    CiderReward,
    Corpus,
    NgramIndex,
    RougeL,
    SubsequenceIndex,
    score_captions,
)
from densecap3d.metrics.corpus import BLEU, CIDER, ROUGE
from densecap3d.structures.errors import InputError
from densecap3d.text.vocabulary import EOS, PAD, UNK, Vocabulary

# `make gpu-check` collects this file, and must run without pycocoevalcap.
Bleu = pytest.importorskip("pycocoevalcap.bleu.bleu").Bleu
CocoCider = pytest.importorskip("pycocoevalcap.cider.cider").Cider
Rouge = pytest.importorskip("pycocoevalcap.rouge.rouge").Rouge

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def coco(candidates, references):
    """pycocoevalcap's corpus scores x 100, and its (3, objects) sentence scores."""
    pair = dict(enumerate(references)), {key: [text] for key, text in enumerate(candidates)}
    bleus, sentence_bleus = Bleu(4).compute_score(*pair, verbose=0)
    cider, rouge = CocoCider().compute_score(*pair), Rouge().compute_score(*pair)
    scores = {"cider": 100 * cider[0], "bleu4": 100 * bleus[3], "rouge": 100 * rouge[0]}
    return scores, np.array([cider[1], sentence_bleus[3], rouge[1]])


def spell(ids):
    return " ".join(f"w{index}" for index in ids)


def padded(sentences, device="cpu"):
    rows = [torch.tensor(ids, dtype=torch.int64) for ids in sentences]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD).to(device)


@pytest.mark.parametrize("seed", range(60))
def test_strings_score_as_in_pycocoevalcap(seed):
    rng = random.Random(seed)
    words = [*"abcdefg"[: rng.randint(1, 7)], *rng.choice([[], ["", " ", "  "], ["\n", "x\ty", "é", "\xa0"]])]
    longest = rng.choice([1, 3, 12, 30, 140])

    def sentence(extra=()):
        return " ".join(rng.choices([*words, *extra], k=rng.randint(0, longest)))

    references = [[sentence() for _ in range(rng.randint(1, 6))] for _ in range(rng.choice([1, 2, 9]))]
    references[0].append("a")  # pycocoevalcap fails on a corpus without any word
    candidates = [rng.choice(["", texts[0], sentence(), sentence(["new", "novel"])]) for texts in references]
    scores, sentences = coco(candidates, references)
    assert score_captions(dict(enumerate(candidates)), dict(enumerate(references))) == pytest.approx(
        scores, abs=1e-9
    )
    assert Corpus(references).tally(candidates)[:, [CIDER, BLEU, ROUGE]].T.numpy() == pytest.approx(
        sentences, abs=1e-11
    )


def test_a_corpus_without_words_scores_nothing():
    assert score_captions({0: "a"}, {0: [""]}) == pytest.approx(
        {"cider": 0, "bleu4": 0, "rouge": 0}, abs=1e-5
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [1, 5, 12])
@pytest.mark.parametrize("step", [1, 1 << 16])  # four such ids, packed side by side, would overflow 64 bits
def test_metric_classes_match_pycocoevalcap_in_any_batches(device, batch, step):
    rng = random.Random(0)

    def sentence(words):
        return [step * rng.randint(1, words) for _ in range(rng.randint(0, 14))]

    references = [[sentence(4) or [step] for _ in range(rng.randint(1, 4))] for _ in range(12)]
    candidates = [sentence(6) for _ in references]
    expected, _ = coco(list(map(spell, candidates)), [list(map(spell, texts)) for texts in references])
    index = NgramIndex(references)
    metrics = {"cider": Cider(index), "bleu4": Bleu4(index), "rouge": RougeL(SubsequenceIndex(references))}
    for name, metric in metrics.items():
        metric.to(device)
        for rows in torch.arange(12).split(batch):
            metric.update(padded([candidates[row] for row in rows], device), rows.to(device))
        assert metric.compute().item() == pytest.approx(expected[name], abs=1e-9)
        assert not metric.state_dict()


@pytest.mark.parametrize("device", DEVICES)
def test_reward_is_cider_of_words_and_eos(device):
    rng = random.Random(1)
    vocabulary = Vocabulary.from_captions(["abcde"])
    words = [*"abcde", "rare", "rarer", " "]
    references = {
        ("scene", index): [tuple(rng.choices(words, k=rng.randint(3, 40))) for _ in range(rng.randint(1, 5))]
        for index in range(8)
    }
    keys = list(references)[::-1]
    groups = [[rng.choices([UNK, *range(4, 9)], k=length) for length in (0, 5, 11, 12)] for _ in keys]
    tokens = torch.stack([padded([[*ids, EOS][:12] for ids in group]) for group in groups])
    with torch.autocast(device, torch.bfloat16):
        rewards = CiderReward(references, vocabulary).to(device)(tokens.to(device), keys)
    assert rewards.dtype == torch.float32
    texts = [[" ".join([*caption, "eos"]) for caption in references[key]] for key in keys]
    for column in range(4):
        _, expected = coco([vocabulary.decode(group[column]) + " eos" for group in groups], texts)
        assert rewards[:, column].cpu().numpy() == pytest.approx(expected[0], abs=1e-5)


def test_reward_reads_no_value_on_the_host():
    reward = CiderReward({("scene", 0): [("a",)], ("scene", 1): [("b",)]}, Vocabulary()).to("meta")
    tokens = torch.zeros(1, 6, 9, dtype=torch.int64, device="meta")  # reading a value of this raises
    assert reward(tokens, [("scene", 1)]).shape == (1, 6)


def test_reward_of_no_objects_is_empty():
    reward = CiderReward({("scene", 0): [("a",)]}, Vocabulary())
    assert reward(torch.zeros(0, 6, 9, dtype=torch.int64), []).shape == (0, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"k": "a"}, {}), "no references"),
        (({"k": "a"}, {"k": []}), "one or more"),
        (({"k": "a"}, {"k": "a chair"}), "a list"),
        (({}, {"k": ["a"]}), "needs one candidate"),
        (({"k": "a " * 2000}, {"k": ["a"]}), "limit"),
        (({"k": "a"}, {"k": ["a"]}, ["spice"]), "unknown metric"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(InputError, match=message):
        score_captions(*arguments)
