import pytest
import torch
import torchvision
from torch import nn

from models import resnet
from tests.helpers import compute_relative_error


@pytest.mark.parametrize("name", ["resnet34", "resnet50"])
@torch.no_grad()
def test_resnet_matches_torchvision(name):
    oracle, images = torchvision.models.get_model(name).eval(), torch.randn(1, 3, 70, 99)
    torch.save(oracle.state_dict(), "weights.pth")
    encoder = resnet.resnet(name, "weights.pth").eval()
    maps = encoder(images)
    assert compute_relative_error(maps[-1], nn.Sequential(*list(oracle.children())[:-2])(images)) < 1e-4
    assert [x.shape[1:] for x in maps] == [
        (c, -(70 // -s), -(99 // -s)) for c, s in zip(encoder.channels, encoder.strides)
    ]
