import pytest
import torch
from tests.tiny import built_with_batch, tiny_module

from densecap3d.losses.captions import likelihood_loss, self_critical_loss
from densecap3d.metrics import CiderReward
from densecap3d.objectives import SelfCritical

TOKENS = torch.tensor([[4, 5, 3], [4, 3, 0], [4, 4, 3]])
LOG_PROBS = -torch.tensor([[1.0, 2, 3], [4, 6, 0], [50, 50, 50]])
COUNTED = torch.tensor([True, True, False])


def test_cross_entropy_is_a_mean_over_the_tokens_of_counted_captions():
    assert likelihood_loss(LOG_PROBS, TOKENS, COUNTED) == pytest.approx(16 / 5)
    assert likelihood_loss(LOG_PROBS, TOKENS, COUNTED, slots=4) == pytest.approx(16 / 8)


def test_the_advantage_weighs_each_captions_mean_log_probability():
    advantage = torch.tensor([[1.0], [-3], [7]])
    loss = self_critical_loss(LOG_PROBS[:, None], TOKENS[:, None], advantage, COUNTED)
    assert loss == pytest.approx((1 * 2 - 3 * 5) / 2)


def test_scst_learns_from_the_gain_over_the_greedy_caption(rooms, tmp_path, monkeypatch):
    module, batch = built_with_batch(tiny_module("bica"), rooms, tmp_path)
    module.objectives["scst"] = critic = SelfCritical(beams=2)
    critic.setup({key: [("a", "chair")] for key in batch.caption_keys})

    def terms(beams, greedy):
        rewards = torch.tensor([beams, beams, greedy])
        monkeypatch.setattr(CiderReward, "score", lambda _, tokens, objects: rewards.expand(len(objects), -1))
        return module.eval().losses(batch, ["scst"]).terms

    assert terms(3.0, 3.0)["caption"] == 0
    assert terms(5.0, 3.0)["caption"].item() == pytest.approx(-2 * terms(0.0, 1.0)["caption"].item())
    assert (terms(5.0, 3.0)["reward"], terms(5.0, 3.0)["baseline"]) == (5, 3)
