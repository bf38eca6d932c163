import torch
from tests.tiny import tiny_module

from densecap3d.structures.classes import CLASSES
from densecap3d.text.vocabulary import UNK, Vocabulary
from densecap3d.training.weights import in_memory, start


def test_a_new_word_starts_close_to_unk():
    torch.manual_seed(0)
    source = tiny_module("bica").build(Vocabulary.from_captions([["a", "red", "chair"]]))
    source.can_caption = True
    with torch.no_grad():
        source.network.decoder.embedding.weight[UNK] = 5  # far from anything that is drawn anew
    module = tiny_module("bica")
    start(module, Vocabulary.from_captions([["the", "wall"]]), CLASSES, in_memory(source))
    the, wall = module.network.decoder.embedding.weight[-2:]
    assert max((the - 5).abs().max(), (wall - 5).abs().max()) < 0.5
    assert not torch.equal(the, wall)
