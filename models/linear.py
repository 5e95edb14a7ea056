"""Linear decoder: one classifier on the encoder's last map ("Applying ViT in Generalized Few-shot Semantic
Segmentation"). It has no pretrained weights.

    decoder = LinearDecoder(channels=[768], num_classes=16)
    logits = decoder([torch.randn(1, 768, 24, 32)])   # (1, 16, 24, 32)
    decoder.grow(5)                                   # 21 classes

Shapes: B batch, C channels, h w grid, K classes.
"""

import torch
from torch import Tensor, nn


class LinearDecoder(nn.Module):
    """[..., (B, C, h, w)] -> (B, K, h, w)."""

    def __init__(self, channels: list[int], num_classes: int) -> None:
        super().__init__()
        self.classifier = nn.Conv2d(channels[-1], num_classes, 1)

    def embed(self, maps: list[Tensor]) -> Tensor:
        """Return the classifier's input. Adding classes does not change it."""
        return maps[-1]  # (B, C, h, w)

    def classify(self, x: Tensor) -> Tensor:
        return self.classifier(x)  # (B, K, h, w)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.classify(self.embed(maps))

    def grow(self, count: int) -> None:
        """Append `count` classes, with random rows."""
        layer = self.classifier
        assert layer.bias is not None
        rows = 0.02 * torch.randn(count, layer.in_channels, 1, 1)
        layer.weight = nn.Parameter(torch.cat([layer.weight, rows.to(layer.weight)]))
        layer.bias = nn.Parameter(torch.cat([layer.bias, layer.bias.new_zeros(count)]))
        layer.out_channels += count
