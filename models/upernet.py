"""UPerNet decoder (arXiv 1807.10221): pyramid pooling on the coarsest map, then a feature pyramid. No auxiliary head.

Loads the state_dict() of transformers' UperNetHead.

    decoder = UPerNet(channels=[256, 512, 1024, 2048], num_classes=16)
    logits = decoder(maps)   # the encoder's maps, fine to coarse -> (B, 16, h, w) on the finest one's grid
    decoder.grow(5)          # 21 classes

Shapes: B batch, C channels, h w grid, K classes.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TAPS = 3  # along each axis of a 3x3 convolution


def resize_like(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[-2:], mode="bilinear").to(x.dtype)


def build_tap_matrix(old_size: int, new_size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return (new_size, old_size * 3): linear resizing along one axis, shifted for each tap of a 3x3 convolution."""
    resizing = F.interpolate(torch.eye(old_size, device=device)[None], new_size, mode="linear")[0]  # (old, new)
    padded = F.pad(resizing, (1, 1))
    shifted = torch.stack([padded[:, tap : tap + new_size] for tap in range(TAPS)], 1)  # (old, 3, new)
    return shifted.flatten(0, 1).T.to(dtype)


# Built outside inference mode, so that training can reuse a matrix that a prediction has cached.
get_tap_matrix = functools.lru_cache(64)(torch.inference_mode(False)(build_tap_matrix))


def apply_resized_conv3x3(x: Tensor, weight: Tensor, like: Tensor) -> Tensor:
    """Return conv2d(resize_like(x, like), weight, padding=1). Mixing channels before resizing is cheaper."""
    B, _, h, w = x.shape
    H, W = like.shape[2:]
    make_matrix = build_tap_matrix if torch.compiler.is_compiling() else get_tap_matrix
    vertical = make_matrix(h, H, x.device, x.dtype)  # (H, h * 3)
    horizontal = make_matrix(w, W, x.device, x.dtype)  # (W, w * 3)
    x = x.permute(0, 2, 3, 1)  # (B, h, w, C)
    rows = []
    for row_weight in weight.permute(2, 3, 0, 1):  # (3, outputs, C)
        taps = F.linear(x, row_weight.flatten(0, 1)).view(B * h, w * TAPS, -1)
        rows.append(horizontal.expand(B * h, -1, -1) @ taps)  # (B * h, W, outputs)
    x = torch.stack(rows, 1).view(B, h * TAPS, -1)
    x = vertical.expand(B, -1, -1) @ x  # (B, H, W * outputs)
    return x.view(B, H, W, -1).permute(0, 3, 1, 2)  # (B, outputs, H, W)


class ConvNormReLU(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
        self.batch_norm = nn.BatchNorm2d(out_channels)

    def apply_norm_relu(self, x: Tensor) -> Tensor:
        norm = self.batch_norm
        # One image pooled to one cell has no batch statistics, unless a SyncBatchNorm takes them across processes.
        if x.numel() == x.shape[1] and isinstance(norm, nn.BatchNorm2d):
            return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps).relu_()
        return norm(x).relu_()

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_norm_relu(self.conv(x))


class UPerNet(nn.Module):
    """Maps (B, C, h, w), fine to coarse -> (B, K, h, w) on the finest grid."""

    def __init__(
        self, channels: list[int], num_classes: int, width: int = 512, pools: tuple[int, ...] = (1, 2, 3, 6)
    ) -> None:
        super().__init__()
        *finer, coarsest = channels
        self.psp_modules = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(cells), ConvNormReLU(coarsest, width, 1)) for cells in pools
        )
        self.bottleneck = ConvNormReLU(coarsest + len(pools) * width, width, 3)
        self.lateral_convs = nn.ModuleList(ConvNormReLU(in_channels, width, 1) for in_channels in finer)
        self.fpn_convs = nn.ModuleList(ConvNormReLU(width, width, 3) for _ in finer)
        self.fpn_bottleneck = ConvNormReLU(len(channels) * width, width, 3)
        self.classifier = nn.Conv2d(width, num_classes, 1)
        self.to(memory_format=torch.channels_last)

    def embed(self, maps: list[Tensor]) -> Tensor:
        """Return the classifier's input. Adding classes does not change it."""
        *finer, coarsest = maps
        pooled = [resize_like(pool(coarsest), coarsest) for pool in self.psp_modules]
        x = self.bottleneck(torch.cat([coarsest, *pooled], 1))  # (B, width, h, w) on the coarsest grid
        levels = [x]
        for feature, lateral, smooth in reversed(list(zip(finer, self.lateral_convs, self.fpn_convs))):
            x = lateral(feature) + resize_like(x, feature)
            levels.insert(0, smooth(x))
        # The paper resizes all levels to the finest grid and concatenates them. This is the same sum, level by level.
        weights = self.fpn_bottleneck.conv.weight.chunk(len(levels), 1)
        x = F.conv2d(levels[0], weights[0], padding=1)
        for level, weight in zip(levels[1:], weights[1:]):
            x = x + apply_resized_conv3x3(level, weight, x)
        return self.fpn_bottleneck.apply_norm_relu(x)  # (B, width, h, w) on the finest grid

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
