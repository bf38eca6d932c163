import pytest
import torch
from tests.multiview.recordings import published_weights, write_weights
from torch.nn import functional as F

from densecap3d import InputError
from densecap3d.multiview.enet import MEAN, STD, load_enet


def plain_enet(tensors, images):
    """The published layers, one by one."""

    def layer(x, name, **options):
        weight, bias = tensors[f"{name}.weight"], tensors.get(f"{name}.bias")
        if weight.ndim == 4:
            return F.conv2d(x, weight, bias, **options)
        if bias is None:
            return F.prelu(x, weight)
        return F.batch_norm(
            x, tensors[f"{name}.running_mean"], tensors[f"{name}.running_var"], weight, bias, eps=1e-3
        )

    x = ((images / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)
    x = layer(layer(torch.cat([layer(x, "0.0", stride=2, padding=1), F.max_pool2d(x, 2)], 1), "2"), "3")
    dilations = {11: 2, 13: 4, 15: 8, 17: 16, 19: 2, 21: 4, 23: 8, 25: 16}
    for block in range(4, 26):
        branch = layer(x, f"{block}.0.0.0", stride=2 if block in (4, 9) else 1)
        for index in range(1, 9 if block in (12, 16, 20, 24) else 8):
            branch = layer(branch, f"{block}.0.0.{index}", padding="same", dilation=dilations.get(block, 1))
        if block in (4, 9):
            x = F.pad(F.max_pool2d(x, 2), (0, 0, 0, 0, 0, branch.shape[1] - x.shape[1]))
        x = layer(x + branch * (0.99 if block < 9 else 0.9), f"{block}.2")
    return x.permute(0, 2, 3, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_merged_network_is_the_published_one(tmp_path, device):
    images = torch.randint(
        256, (2, 136, 144, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8
    )
    state = torch.get_rng_state()
    enet = load_enet(write_weights(tmp_path / "a.pth"), device)
    assert torch.equal(state, torch.get_rng_state())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        features = enet(images.to(device)).cpu()
    torch.testing.assert_close(features, plain_enet(published_weights(), images), atol=1e-5, rtol=1e-4)


def test_refusals(tmp_path):
    path = write_weights(tmp_path / "a.pth")
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        load_enet(path, "cuda:99")
    for content in ({"a": torch.ones(1)}, published_weights() | {"3.weight": torch.ones(1)}, [1]):
        torch.save(content, path)
        with pytest.raises(InputError, match=r"a\.pth: damaged, or not ENet weights"):
            load_enet(path)
    torch.save(print, path)
    with pytest.raises(InputError, match=r"a\.pth: it is not a PyTorch file, or it holds objects"):
        load_enet(path)
