"""Mask Transformer decoder (Segmenter, arXiv 2105.05633): patches and class tokens attend to each other, and a
patch's logits are its cosine similarities to the classes. It has no pretrained weights.

    decoder = MaskTransformer(channels=[768], num_classes=16)
    logits = decoder([torch.randn(1, 768, 24, 32)])   # (1, 16, 24, 32)
    decoder.grow(5)                                   # 21 classes

Maps of different sizes can share one padded batch: pass `padding_mask`, and padded patches are never attended to.

Shapes: B batch, C channels, h w grid, N tokens, K classes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_SIZE = 64
MLP_RATIO = 4
LOGIT_SCALE = 2.5  # at 1, the norm across classes would cap the logits too low for a confident answer


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_SIZE
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def compute_queries_keys_values(self, x: Tensor) -> tuple[Tensor, ...]:
        qkv = self.qkv(x).unflatten(2, (3, self.heads, HEAD_SIZE))
        return qkv.permute(2, 0, 3, 1, 4).unbind()  # (B, heads, N, 64) each

    def attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        x = F.scaled_dot_product_attention(q, k, v, key_mask)  # (B, heads, N, 64)
        return self.proj(x.transpose(1, 2).flatten(2))  # (B, N, C)

    def forward(self, x: Tensor, key_mask: Tensor | None) -> Tensor:
        q, k, v = self.compute_queries_keys_values(x)
        return self.attend(q, k, v, key_mask)


class Mlp(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, MLP_RATIO * width)
        self.fc2 = nn.Linear(MLP_RATIO * width, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.drop(F.gelu(self.fc1(x))))  # (B, N, C)


class Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, dropout)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor, key_mask: Tensor | None) -> Tensor:
        x = x + self.drop(self.attn(self.norm1(x), key_mask))  # (B, N, C)
        return x + self.drop(self.mlp(self.norm2(x)))  # (B, N, C)


def build_key_mask(padding_mask: Tensor | None, num_classes: int) -> Tensor | None:
    """Map `padding_mask` (B, h, w), True at padding, to (B, 1, 1, h * w + K), True at the tokens to attend to."""
    if padding_mask is None:
        return None
    return F.pad(~padding_mask.flatten(1), (0, num_classes), value=True)[:, None, None]


class MaskTransformer(nn.Module):
    """[..., (B, C, h, w)] -> (B, K, h, w)."""

    def __init__(self, channels: list[int], num_classes: int, depth: int = 2, dropout: float = 0.1) -> None:
        super().__init__()
        width = channels[-1]
        self.proj_dec = nn.Linear(width, width)
        self.cls_emb = nn.Parameter(0.02 * torch.randn(1, num_classes, width))
        self.blocks: Any = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.decoder_norm = nn.LayerNorm(width)
        self.proj_patch = nn.Parameter(torch.eye(width))
        self.proj_classes = nn.Parameter(torch.eye(width))
        self.mask_norm = nn.LayerNorm(num_classes)
        nn.init.constant_(self.mask_norm.weight, LOGIT_SCALE)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        # Untrained, it passes the encoder's features on as they are. Random projections would distort their cosines,
        # from which new classes are learned, and random branches would drown the class embeddings.
        nn.init.eye_(self.proj_dec.weight)
        for name, parameter in self.blocks.named_parameters():
            if name.endswith(("proj.weight", "fc2.weight")):
                nn.init.zeros_(parameter)

    def initialize_randomly(self) -> None:
        """Apply Segmenter's random initialization, which needs a long schedule."""
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
        for projection in (self.proj_patch, self.proj_classes):
            nn.init.normal_(projection, std=len(projection) ** -0.5)
        nn.init.ones_(self.mask_norm.weight)

    def embed(self, maps: list[Tensor]) -> Tensor:
        """Project the last map. Adding classes does not change this part."""
        return self.proj_dec(maps[-1].permute(0, 2, 3, 1)).permute(0, 3, 1, 2)  # (B, C, h, w)

    def project_patches(self, tokens: Tensor) -> Tensor:
        return F.normalize(self.decoder_norm(tokens) @ self.proj_patch, dim=-1)  # (B, h * w, C)

    def project_classes(self, tokens: Tensor) -> Tensor:
        vectors = self.decoder_norm(tokens) @ self.proj_classes
        return F.normalize(vectors.to(self.cls_emb.dtype), dim=-1)  # (B, K, C)

    def compute_cosines(self, patches: Tensor, classes: Tensor) -> Tensor:
        # The norm across classes removes their mean anyway. Left in, it would magnify half precision's rounding.
        classes = classes - classes.mean(1, keepdim=True)
        return (patches @ classes.mT).to(self.cls_emb.dtype)  # (B, h * w, K)

    def compare_to_classes(self, x: Tensor, class_embeddings: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """Return the cosines (B, h * w, K) between the patches of `x` and `class_embeddings` (1 or B, K, C)."""
        B, _, h, w = x.shape
        K = class_embeddings.shape[1]
        key_mask = build_key_mask(padding_mask, K)
        tokens = torch.cat([x.flatten(2).mT, class_embeddings.expand(B, -1, -1)], 1)  # (B, h * w + K, C)
        for block in self.blocks:
            tokens = block(tokens, key_mask)
        patches, classes = tokens.split([h * w, K], 1)
        return self.compute_cosines(self.project_patches(patches), self.project_classes(classes))

    def classify(self, x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        logits = self.mask_norm(self.compare_to_classes(x, self.cls_emb, padding_mask))  # (B, h * w, K)
        return logits.mT.unflatten(2, x.shape[2:])  # (B, K, h, w)

    def forward(self, maps: list[Tensor], padding_mask: Tensor | None = None) -> Tensor:
        """`padding_mask` is bool (B, h, w), and True where the last map is padding."""
        return self.classify(self.embed(maps), padding_mask)

    def grow(self, count: int) -> None:
        """Append `count` classes, with random embeddings. The norm across classes grows too."""
        embeddings = 0.02 * torch.randn(1, count, self.cls_emb.shape[2])
        self.cls_emb = nn.Parameter(torch.cat([self.cls_emb, embeddings.to(self.cls_emb)], 1))
        norm = self.mask_norm
        norm.weight = nn.Parameter(torch.cat([norm.weight, norm.weight.new_ones(count)]))
        norm.bias = nn.Parameter(torch.cat([norm.bias, norm.bias.new_zeros(count)]))
        norm.normalized_shape = (len(norm.weight),)
