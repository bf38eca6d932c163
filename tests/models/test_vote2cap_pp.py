import torch
from tests.tiny import tiny_module

from densecap3d.text.vocabulary import SPECIALS, Vocabulary


@torch.no_grad()
def test_each_local_token_carries_the_sinusoids_of_its_rank_by_distance():
    torch.manual_seed(0)
    network = tiny_module("vote2cap-pp").build(Vocabulary([*SPECIALS, "a"])).network.eval()
    found, first = network.detect(torch.rand(1, 200, 10) * 3), torch.tensor([0])
    context = network.prompt(found, first, first).context[0]  # (local tokens, width)

    distances = (found.scene.tokens.xyz[0] - found.detections.query_xyz[0, 0]).norm(dim=-1)
    nearest = distances.argsort()[: len(context)]
    added = context - network.prompter.local(found.memory)[0, nearest]
    ranks = torch.arange(len(context))
    torch.testing.assert_close(added[:, 0], ranks.sin(), rtol=0, atol=1e-5)
    torch.testing.assert_close(added[:, 1], ranks.cos(), rtol=0, atol=1e-5)
