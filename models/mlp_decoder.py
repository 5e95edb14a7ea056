"""SSformer's all-MLP decoder ("SSformer: A Lightweight Transformer for Semantic Segmentation").

Loads the `decode_head.` part of its checkpoints, which are in MMSegmentation's layout.

    decoder = MLPDecoder(channels=[96, 192, 384, 768], num_classes=150)
    logits = decoder(maps)   # the encoder's maps, fine to coarse -> (B, 150, h, w) on the finest one's grid
    decoder.grow(5)          # 155 classes

Shapes: B batch, C channels, h w grid, K classes.
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def build_conv_norm_relu(in_channels: int, out_channels: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(out_channels), relu=nn.ReLU(inplace=True)))


class MLPDecoder(nn.Module):
    """Maps (B, C, h, w), fine to coarse -> (B, K, h, w) on the finest grid."""

    def __init__(self, channels: list[int], num_classes: int, width: int = 256, dropout: float = 0.1) -> None:
        super().__init__()
        self.convs = nn.ModuleList(build_conv_norm_relu(in_channels, width) for in_channels in channels)
        self.fusion_conv = build_conv_norm_relu(len(channels) * width, width)
        self.dropout = nn.Dropout2d(dropout)
        self.conv_seg = nn.Conv2d(width, num_classes, 1)
        nn.init.normal_(self.conv_seg.weight, std=0.01)
        nn.init.zeros_(self.conv_seg.get_parameter("bias"))

    @property
    def classifier(self) -> nn.Conv2d:
        return self.conv_seg

    def embed(self, maps: list[Tensor]) -> Tensor:
        """Return the classifier's input. Adding classes does not change it."""
        # The paper upsamples, concatenates and fuses. Fusing commutes with upsampling, and is cheaper before it.
        fuse, norm, relu = self.fusion_conv
        weights = fuse.get_parameter("weight").chunk(len(maps), 1)
        levels = [F.conv2d(conv(x), weight) for x, conv, weight in zip(maps, self.convs, weights)]
        x = levels[0]  # (B, width, h, w)
        for level in levels[1:]:
            x += F.interpolate(level, x.shape[2:], mode="bilinear")
        return relu(norm(x))  # (B, width, h, w)

    def classify(self, x: Tensor) -> Tensor:
        return self.conv_seg(self.dropout(x))  # (B, K, h, w)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.classify(self.embed(maps))

    def grow(self, count: int) -> None:
        """Append `count` classes, with random rows."""
        layer = self.conv_seg
        assert layer.bias is not None
        rows = 0.02 * torch.randn(count, layer.in_channels, 1, 1)
        layer.weight = nn.Parameter(torch.cat([layer.weight, rows.to(layer.weight)]))
        layer.bias = nn.Parameter(torch.cat([layer.bias, layer.bias.new_zeros(count)]))
        layer.out_channels += count
