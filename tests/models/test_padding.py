import torch
from tests.models.test_pretrained import save_language_model

from densecap3d.models.captioner import Prompt
from densecap3d.models.pretrained import PretrainedCaptioner
from densecap3d.text.vocabulary import EOS, PAD, Vocabulary


@torch.no_grad()
def test_padding_adds_nothing_to_a_language_models_log_probability(tmp_path):
    captioner = PretrainedCaptioner(8, 0, str(save_language_model(tmp_path, "gpt2")), length=5)
    captioner.setup(Vocabulary(), None)
    prompt = Prompt(torch.randn(1, 1, 8), torch.randn(1, 4, 8))
    padded = torch.tensor([[[20, 30, EOS, PAD, PAD]]])
    bare = captioner.eval().log_probs(prompt, padded[..., :3])
    assert (bare < 0).all()
    torch.testing.assert_close(captioner.log_probs(prompt, padded), torch.nn.functional.pad(bare, (0, 2)))
