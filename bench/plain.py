"""The plain baseline: the work that the GFSS paper's released code does, written anew.

Images are padded to squares. Everything is fp32, attention matrices are explicit, and the loss is taken on every pixel.
Adaptation leaves dropout on and finds gradients for frozen weights. Unlike the released code, base training here
makes no backward pass through the frozen encoder.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from engine.samples import Sample
from models import vit
from models.mask_transformer import HEAD_SIZE, Attention
from models.segmenter.masks import IGNORE_INDEX, resize_mask
from models.segmenter.network import MEAN, STD


def build_timm_encoder(name: str, size: int | tuple[int, ...], fused: bool) -> Any:
    """timm's ViT, with random weights, which take as long as trained ones."""
    encoder = timm.create_model(vit.SIZES[name].repo, img_size=size).eval().requires_grad_(False)
    for block in encoder.blocks:
        block.attn.fused_attn = fused
    return encoder


def encode(encoder: Any, images: Tensor) -> Tensor:
    tokens = encoder.forward_features(images)[:, encoder.num_prefix_tokens :]
    return tokens.unflatten(1, encoder.patch_embed.grid_size).permute(0, 3, 1, 2)


def load_padded_square(sample: Sample, lookup_table: np.ndarray, size: int) -> tuple[Tensor, Tensor]:
    """The image (3, size, size) and its labels (size, size)."""
    image = sample.load_image()
    W, H = (round(side * size / max(image.size)) for side in image.size)
    pixels = torch.from_numpy(np.array(image.resize((W, H), Image.Resampling.BILINEAR)))
    pixels = ((pixels / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)
    labels = torch.from_numpy(lookup_table[resize_mask(sample.load_labels(), (W, H))]).long()
    padding = (0, size - W, 0, size - H)
    return F.pad(pixels, padding), F.pad(labels, padding, value=IGNORE_INDEX)


class ExplicitAttention(nn.Module):
    def __init__(self, attention: Attention, dropout: nn.Module) -> None:
        super().__init__()
        self.qkv = attention.qkv
        self.proj = attention.proj
        self.drop = dropout

    def forward(self, x: Tensor, key_mask: None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        weights = self.drop((q @ k.mT * HEAD_SIZE**-0.5).softmax(-1))
        return self.proj((weights @ v).transpose(1, 2).flatten(2))


def build_plain_decoder(decoder: Any, novel_count: int = 0) -> Any:
    decoder = copy.deepcopy(decoder).float().requires_grad_()
    decoder.grow(novel_count)
    for block in getattr(decoder, "blocks", []):
        block.attn = ExplicitAttention(block.attn, block.drop)
    return decoder


def compute_pixel_logits(decoder: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
    return F.interpolate(decoder([features]), labels.shape[1:], mode="bilinear")


def build_adaptation_step(
    decoder: nn.Module, features: Tensor, labels: Tensor, base_count: int, lr: float
) -> Callable[[], None]:
    """One SGD step on a grown decoder. The labels are background, ignored, or novel: `base_count` and above."""
    trained = [x for name, x in decoder.named_parameters() if name.startswith(("classifier", "cls_emb", "mask_norm"))]
    optimizer = torch.optim.SGD(trained, lr)
    valid = labels != IGNORE_INDEX
    num_classes = len(trained[-1])
    one_hot = labels.new_zeros(len(labels), num_classes, *labels.shape[1:], dtype=torch.float32)
    one_hot.scatter_(1, (labels * valid)[:, None], valid[:, None].float())

    def step() -> None:
        probabilities = compute_pixel_logits(decoder, features, labels).softmax(1)
        adjusted = torch.cat(
            [
                probabilities[:, :base_count].sum(1, keepdim=True),
                torch.zeros_like(probabilities[:, 1:base_count]),
                probabilities[:, base_count:],
            ],
            1,
        )
        loss = -(one_hot * (adjusted + 1e-10).log()).sum() / valid.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def run_training_step(decoder: nn.Module, optimizer: torch.optim.Optimizer, features: Tensor, labels: Tensor) -> None:
    loss = F.cross_entropy(compute_pixel_logits(decoder.train(), features, labels), labels, ignore_index=IGNORE_INDEX)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def run_validation_step(decoder: nn.Module, features: Tensor, labels: Tensor) -> Tensor:
    logits = compute_pixel_logits(decoder.eval(), features, labels)
    valid = labels != IGNORE_INDEX
    num_classes = logits.shape[1]
    return (labels[valid] * num_classes + logits.max(1).indices[valid]).bincount(minlength=num_classes**2)
