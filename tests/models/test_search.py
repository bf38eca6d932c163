import pytest
import torch

from densecap3d.models import search as searching
from densecap3d.models.attention import BlockSpec
from densecap3d.models.language import CaptionDecoder, Prompt
from densecap3d.models.search import search
from densecap3d.ops import shapes
from densecap3d.text.vocabulary import EOS, PAD, SOS, Vocabulary

WORDS, LENGTH, OBJECTS = 9, 7, 5


def decoder_and_prompt(seed, cross, start):
    torch.manual_seed(seed)
    decoder = CaptionDecoder(BlockSpec(8, 2, 16, 0.1), 2, WORDS, LENGTH, cross=cross, tied=False).eval()
    decoder.classifier.weight.data *= 3
    return decoder, Prompt(torch.randn(OBJECTS, start, 8), torch.randn(OBJECTS, 3, 8) if cross else None)


def plain_search(decoder, prompt, row, beams):
    """One object, with no cache and no early stop: every sentence is run whole, at every step."""
    one = Prompt(*(part if part is None else part[row, None] for part in prompt))
    live, ended = [[]], []
    for step in range(1, LENGTH + 1):
        words = [EOS] if step == LENGTH and beams > 1 else sorted(set(range(WORDS)) - {PAD, SOS})
        longer = [[*beam, word] for beam in live for word in words]
        if not longer:
            break
        sums = decoder.log_probs(one, torch.tensor([longer]))[0].sum(-1).tolist()
        kept = sorted(zip(sums, longer, strict=True), reverse=True)[:beams]
        ended += [(total / step, beam) for total, beam in kept if beam[-1] == EOS or step == LENGTH]
        live = [beam for _, beam in kept if beam[-1] != EOS]
    return [beam for _, beam in sorted(ended, reverse=True)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("cross", "start"), [(True, 1), (False, 2)])
@pytest.mark.parametrize(("beams", "best"), [(1, 1), (3, 1), (3, 3)])
@torch.no_grad()
def test_cached_search_equals_uncached(seed, cross, start, beams, best):
    decoder, prompt = decoder_and_prompt(seed, cross, start)
    found = search(decoder, prompt, beams, best).tolist()
    unpadded = [[[word for word in caption if word != PAD] for caption in captions] for captions in found]
    assert unpadded == [plain_search(decoder, prompt, row, beams)[:best] for row in range(OBJECTS)]


@pytest.mark.parametrize("seed", range(4))
def test_the_greedy_caption_beside_the_beams_is_the_one_written_alone(seed):
    decoder, prompt = decoder_and_prompt(seed, True, 1)
    both = search(decoder, prompt, 3, 3, greedy=True)
    for found, alone in (
        (both[:, :3], search(decoder, prompt, 3, 3)),
        (both[:, 3:], search(decoder, prompt)),
    ):
        assert torch.equal(found, torch.nn.functional.pad(alone, (0, found.shape[2] - alone.shape[2])))


@torch.no_grad()
def test_captions_that_never_fork_get_the_log_probabilities_of_whole_ones():
    decoder, prompt = decoder_and_prompt(0, True, 2)
    captions, objects = torch.randint(EOS + 1, WORDS, (OBJECTS, 3, 4)), torch.arange(OBJECTS)
    expected, decoding = decoder.log_probs(prompt, captions), decoder.begin(prompt, 3, forks=False)
    for step in range(4):
        words = captions[objects, :, step]
        torch.testing.assert_close(
            decoding.log_probs.gather(2, words[..., None])[..., 0], expected[objects, :, step]
        )
        decoding.extend(words, None)
        decoding.keep(torch.arange(1, len(objects)))
        objects = objects[1:]


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("greedy", [False, True])
def test_a_search_of_fixed_shapes_writes_the_same(monkeypatch, beams, greedy):
    decoder, prompt = decoder_and_prompt(0, True, 1)
    expected = search(decoder, prompt, beams, beams, greedy=greedy)
    monkeypatch.setattr(shapes, "FIXED_EVERYWHERE", True)
    monkeypatch.setattr(searching, "CHECK_INTERVAL", 4)
    found = search(decoder, prompt, beams, beams, greedy=greedy)
    assert found.shape[2] == LENGTH
    assert torch.equal(found[..., : expected.shape[-1]], expected)
    assert (found[..., expected.shape[-1] :] == PAD).all()


def test_more_beams_than_words_give_real_captions():
    decoder, prompt = decoder_and_prompt(0, False, 1)
    tokens = search(decoder, prompt, 40)[:, 0]
    assert ((tokens == EOS).sum(1) == 1).all()
    assert (tokens != SOS).all()


def test_targets_end_in_eos_unless_it_is_cut():
    decoder, _ = decoder_and_prompt(0, False, 1)
    words = torch.tensor([[4, 5, 0, 0, 0, 0, 0, 0], [4] * 8])
    assert decoder.targets(words, LENGTH).tolist() == [[4, 5, EOS, 0, 0, 0, 0], [4] * 7]
    assert decoder.targets(words, LENGTH - 1).tolist() == [[4, 5, EOS, 0, 0, 0, 0], [4] * 6 + [EOS]]


def test_vocabulary_keeps_markers_out_of_captions():
    vocabulary = Vocabulary.from_captions([["b", "eos", "a"], ["b"]])
    assert vocabulary.words[4:] == ("b", "a")
    assert vocabulary.decode([*vocabulary.encode(["a", "eos", "new"]), EOS, 4]) == "a unk unk"
