"""The head that models of checkpoint formats 3 and 4 hold: a linear probe, corrected by a few convolutions.

Shapes: B batch, C channels, H W pixels, h w grid, K added classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..matcher import Match, apply_edge_aware_smoothing
from ..pixel_head import resize_like

WIDTH = 24
PROBE_SCALE = 8
MATCHER_WEIGHT = 0.5
MIN_LOG_PROBABILITY = -10
COARSE_GAIN = 3
CORRECTION_GAIN = 2
SIMILARITY_RANGE = (0.45, 0.6)  # of an image to the supports, relative to theirs; the head fades in across it
EPS = 1e-12


def build_conv_norm_relu(in_channels: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, outputs, 3, stride, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class ConvHead(nn.Module):
    mean: Tensor
    std: Tensor
    probe: Tensor

    def __init__(self, state: dict[str, Tensor], pixel_weight: float, similarity: float) -> None:
        super().__init__()
        self.pixel_weight = pixel_weight  # of the convolutions' probabilities, beside the patches'
        self.similarity = similarity  # of the supports to each other
        outputs = state["probe"].shape[1]
        for name in ("mean", "std", "probe"):
            self.register_buffer(name, state[name])
        self.vote_weights = nn.Parameter(torch.ones(2, outputs, 1, 1))
        self.embed_votes = nn.Conv2d(2 * outputs, WIDTH, 1)
        self.stem = build_conv_norm_relu(3, WIDTH // 2)
        self.down1 = build_conv_norm_relu(WIDTH // 2, WIDTH, stride=2)
        self.down2 = build_conv_norm_relu(WIDTH, WIDTH, stride=2)
        self.context = nn.Sequential(build_conv_norm_relu(WIDTH, WIDTH), build_conv_norm_relu(WIDTH, WIDTH, dilation=2))
        self.up1 = build_conv_norm_relu(WIDTH, WIDTH // 2)
        self.up2 = nn.Sequential(nn.Conv2d(WIDTH // 2, WIDTH // 2, 1), nn.ReLU(inplace=True))
        self.correction = nn.Conv2d(WIDTH // 2, outputs, 1)
        self.load_state_dict(state)
        self.to(memory_format=torch.channels_last).eval().requires_grad_(False)

    def compute_corrected_logits(self, images: Tensor, probe: Tensor, matcher: Tensor) -> Tensor:
        embedded = self.embed_votes(COARSE_GAIN * torch.cat([probe, matcher.exp()], 1))  # (B, width, h, w)
        full = self.stem(images.contiguous(memory_format=torch.channels_last))  # (B, width / 2, H, W)
        half = self.down1(full)
        quarter = self.down2(half)
        x = self.context(quarter + resize_like(embedded, quarter))
        x = self.up1(half + resize_like(x, half))
        x = self.up2(full + resize_like(x, full))
        coarse = PROBE_SCALE * probe * self.vote_weights[0] + MATCHER_WEIGHT * matcher * self.vote_weights[1]
        return resize_like(coarse, images) + CORRECTION_GAIN * self.correction(x)  # (B, 1 + K, H, W)

    def forward(self, images: Tensor, features: Tensor, match: Match, edges: Tensor) -> Tensor:
        """Return probabilities (B, 1 + K, H, W)."""
        patches = (features.flatten(2).mT - self.mean) / (self.std * len(self.std) ** 0.5)
        probe = (F.pad(patches, (0, 1), value=1) @ self.probe).mT.unflatten(2, features.shape[2:])
        matcher = F.pad(match.logits, (0, 0, 0, 0, 1, 0)).log_softmax(1).clamp(min=MIN_LOG_PROBABILITY)
        low, high = (fraction * self.similarity for fraction in SIMILARITY_RANGE)
        blend_weight = ((match.similarity - low) / (high - low + EPS)).clamp(0, 1).view(-1, 1, 1, 1)
        logits = matcher.lerp(PROBE_SCALE * probe + MATCHER_WEIGHT * matcher, blend_weight)
        coarse = resize_like(apply_edge_aware_smoothing(logits, edges), images)
        if not self.pixel_weight:
            return coarse
        corrected = self.compute_corrected_logits(images, probe, matcher).softmax(1)
        return coarse.lerp(corrected, self.pixel_weight * blend_weight)
