"""ResNet-34 and ResNet-50 encoders (arXiv 1512.03385): torchvision's, undilated, without the classifier.

Loads torchvision's ImageNet weights, as .safetensors or .pth.

    encoder = resnet("resnet50").eval()           # or resnet("resnet50", weights="resnet50-0676ba61.pth")
    maps = encoder(torch.randn(1, 3, 320, 448))   # four maps, fine to coarse
    encoder.channels, encoder.strides             # [256, 512, 1024, 2048], [4, 8, 16, 32]

Shapes: B batch, C channels, H W pixels, h w grid.
"""

from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import resnet as torchvision_resnet

DEPTHS = [3, 4, 6, 3]
EXPECTED_WEIGHTS = "Pass a state dict in torchvision's layout, not transformers'; a run's best.pt goes to --init."
BLOCKS = {"resnet34": torchvision_resnet.BasicBlock, "resnet50": torchvision_resnet.Bottleneck}


class ResNet(torchvision_resnet.ResNet):
    """(B, 3, H, W) -> the four stages' (B, C, h, w)."""

    def __init__(self, name: str, in_channels: int = 3) -> None:
        super().__init__(BLOCKS[name], DEPTHS)
        del self.fc, self.avgpool
        self.channels = [width * BLOCKS[name].expansion for width in (64, 128, 256, 512)]
        self.strides = [4, 8, 16, 32]
        if in_channels != 3:
            self.adapt_in_channels(in_channels)
        self.to(memory_format=torch.channels_last)

    def adapt_in_channels(self, in_channels: int) -> None:
        """Make the RGB first layer take `in_channels`. As in timm, its filters repeat, scaled to keep their sum."""
        conv = self.conv1
        repeated = conv.weight.detach()[:, torch.arange(in_channels) % 3] * (3 / in_channels)
        conv.weight = nn.Parameter(repeated if in_channels > 1 else conv.weight.detach().sum(1, keepdim=True))
        conv.in_channels = in_channels

    def forward(self, images: Tensor) -> list[Tensor]:
        x = images.contiguous(memory_format=torch.channels_last)
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))  # (B, 64, H / 4, W / 4)
        maps = []
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)  # (B, C, h, w)
            maps.append(x)
        return maps


def download_weights(url: str, file: Path) -> dict[str, Tensor]:
    """Return the weights that torch.hub keeps in `file`. A missing or truncated file is downloaded again."""
    with suppress(FileNotFoundError, SafetensorError):
        return load_file(file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(file))
        return load_file(file)
    except (OSError, HTTPException, SafetensorError) as error:
        raise OSError(f"cannot download {url} ({error}).\nDownload it yourself and pass it as --weights.") from error


def resnet(name: str = "resnet50", weights: str | Path | None = None, in_channels: int = 3) -> ResNet:
    """Return the pretrained model `name`. Without a `weights` file, torch.hub downloads one once."""
    url = f"https://huggingface.co/timm/{name}.tv_in1k/resolve/main/model.safetensors"
    cached = Path(torch.hub.get_dir(), "checkpoints", f"{name}.tv_in1k.safetensors")
    downloaded = None if weights else download_weights(url, cached)
    model = ResNet(name)
    try:
        file = Path(weights or "")
        state: Any = downloaded or (
            load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
        )
        state = state.get("state_dict", state)
        model.load_state_dict({key: tensor for key, tensor in state.items() if not key.startswith("fc.")})
    except Exception as error:
        cause = " ".join(str(error).split())[:160]
        message = f"--weights {weights} cannot be loaded in place of {url} ({cause}).\n{EXPECTED_WEIGHTS}"
        raise OSError(message) from error
    if in_channels != 3:
        model.adapt_in_channels(in_channels)
    return model
