"""Vision Transformer encoder: DINO (arXiv 2104.14294) and DINOv2 (arXiv 2304.07193), with or without registers.

Loads timm's copies of the weights, the official .pth files (backbone or full), and a torch.hub model's state_dict().

    encoder = vit("dinov2").eval()                      # or vit("dinov2", weights="dinov2_vitb14_pretrain.pth")
    [features] = encoder(torch.randn(1, 3, 336, 448))   # (1, 768, 24, 32)
    encoder.channels, encoder.strides                   # [768], [14]

Shapes: B batch, C channels, H W pixels, h w grid, N tokens.
"""

import math
import re
import zipfile
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

HEAD_SIZE = 64
MLP_RATIO = 4
NORM_EPS = 1e-6
POSITION_OFFSET = 0.1  # the official code adds this to the grid, so that its scale factor never rounds down
EXPECTED_WEIGHTS = (
    "Pass a state dict in timm's or the official layout, not transformers'; a run's best.pt goes to --init."
)
CACHED_GRIDS = 64
UNUSED_PREFIXES = ("mask_token", "head.", "dino_head.", "ibot_head.", "student.", "dino_loss.", "ibot_patch_loss.")


class Size(NamedTuple):
    repo: str
    width: int
    depth: int
    patch: int = 14
    grid: int = 37  # side of the pretrained position table
    layer_scale: bool = True
    registers: int = 0


SIZES = {
    "dino": Size("vit_base_patch16_224.dino", 768, 12, patch=16, grid=14, layer_scale=False),
    "dinov2-s": Size("vit_small_patch14_dinov2.lvd142m", 384, 12),
    "dinov2": Size("vit_base_patch14_dinov2.lvd142m", 768, 12),
    "dinov2-l": Size("vit_large_patch14_dinov2.lvd142m", 1024, 24),
    "dinov2-reg": Size("vit_base_patch14_reg4_dinov2.lvd142m", 768, 12, registers=4),
}


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_SIZE
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        B, N, C = x.shape
        qkv = self.qkv(x).view(B, N, 3, self.heads, HEAD_SIZE)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # (B, heads, N, 64) each
        x = F.scaled_dot_product_attention(q, k, v)  # (B, heads, N, 64)
        x = x.transpose(1, 2).reshape(B, N, C)
        return self.proj(x)  # (B, N, C)


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, MLP_RATIO * width)
        self.fc2 = nn.Linear(MLP_RATIO * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))  # (B, N, C)


class Residual(nn.Module):
    """Adds a branch to the stream, through DINOv2's LayerScale where there is one."""

    def __init__(self, width: int, layer_scale: bool) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width)) if layer_scale else None

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        if self.gamma is None:
            return x + branch
        return torch.addcmul(x, branch, self.gamma)


class Block(nn.Module):
    def __init__(self, width: int, layer_scale: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=NORM_EPS)
        self.attn = Attention(width)
        self.ls1 = Residual(width, layer_scale)
        self.norm2 = nn.LayerNorm(width, eps=NORM_EPS)
        self.mlp = Mlp(width)
        self.ls2 = Residual(width, layer_scale)

    def forward(self, x: Tensor) -> Tensor:
        x = self.ls1(x, self.attn(self.norm1(x)))  # (B, N, C)
        return self.ls2(x, self.mlp(self.norm2(x)))  # (B, N, C)


class ViT(nn.Module):
    """(B, 3, H, W) -> [(B, C, h, w)]: the last layer's patch tokens, after the final norm."""

    def __init__(self, size: Size, in_channels: int = 3) -> None:
        super().__init__()
        self.size = size
        self.channels = [size.width]
        self.strides = [size.patch]
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(in_channels, size.width, size.patch, size.patch)})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, size.width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + size.grid**2, size.width))
        self.register_tokens = nn.Parameter(torch.zeros(1, size.registers, size.width)) if size.registers else None
        self.blocks: Any = nn.ModuleList(Block(size.width, size.layer_scale) for _ in range(size.depth))
        self.norm = nn.LayerNorm(size.width, eps=NORM_EPS)
        self.position_cache: dict[tuple, Tensor] = {}

    def adapt_in_channels(self, in_channels: int) -> None:
        """Make the RGB first layer take `in_channels`. As in timm, its filters repeat, scaled to keep their sum."""
        conv: Any = self.patch_embed["proj"]
        repeated = conv.weight.detach()[:, torch.arange(in_channels) % 3] * (3 / in_channels)
        conv.weight = nn.Parameter(repeated if in_channels > 1 else conv.weight.detach().sum(1, keepdim=True))
        conv.in_channels = in_channels

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Adopt a position table of any size: a model that was trained at another resolution has one."""
        table = state.get(f"{prefix}pos_embed")
        if table is not None and table.shape[1] != self.pos_embed.shape[1]:
            self.pos_embed.data = self.pos_embed.new_empty(1, table.shape[1], self.size.width)
        super()._load_from_state_dict(state, prefix, *args)

    def count_layers_above(self, parameter_name: str) -> int:
        """For layer-wise learning-rate decay: 0 for the final norm, 1 for the last block, and so on to the input."""
        module, *rest = parameter_name.split(".")
        if module == "blocks":
            return self.size.depth - int(rest[0])
        return 0 if module == "norm" else self.size.depth + 1

    def resize_positions(self, h: int, w: int) -> Tensor:
        """Return the position embeddings (1, h * w, C), resized as the official code does it."""
        positions = self.pos_embed[:, 1:]
        grid = math.isqrt(positions.shape[1])
        if (h, w) == (grid, grid):
            return positions
        table = positions.unflatten(1, (grid, grid)).permute(0, 3, 1, 2).float()  # (1, C, grid, grid)
        if self.size.registers:
            table = F.interpolate(table, (h, w), mode="bicubic", antialias=True)
        else:
            scale = ((h + POSITION_OFFSET) / grid, (w + POSITION_OFFSET) / grid)
            table = F.interpolate(table, scale_factor=scale, mode="bicubic")
        return table.flatten(2).mT.to(positions.dtype)

    def get_positions(self, h: int, w: int) -> Tensor:
        """Return `resize_positions(h, w)`, cached for each grid until the weights change or move."""
        table = self.pos_embed
        is_training = table.requires_grad and torch.is_grad_enabled()
        if is_training or torch.compiler.is_compiling() or table.is_inference():
            return self.resize_positions(h, w)
        key = (h, w, table.data_ptr(), table._version)
        positions = self.position_cache.get(key)
        if positions is None:
            if len(self.position_cache) >= CACHED_GRIDS:
                self.position_cache.clear()
            positions = self.resize_positions(h, w)
            self.position_cache[key] = positions
        return positions

    def forward_intermediates(self, images: Tensor, depths: list[int]) -> list[Tensor]:
        """Return the feature map after each number of blocks in `depths`, through the final norm."""
        B, _, H, W = images.shape
        patch = self.size.patch
        images = F.pad(images.to(self.pos_embed.dtype), (0, -W % patch, 0, -H % patch))
        patches = self.patch_embed["proj"](images)  # (B, C, h, w)
        h, w = patches.shape[2:]
        patches = patches.flatten(2).mT + self.get_positions(h, w)  # (B, h * w, C)

        prefix = self.cls_token + self.pos_embed[:, :1]  # (1, 1, C)
        if self.register_tokens is not None:
            prefix = torch.cat([prefix, self.register_tokens], 1)
        x = torch.cat([prefix.expand(B, -1, -1), patches], 1)  # (B, N, C)

        maps = []
        for start, end in zip([0, *depths], depths):
            for block in self.blocks[start:end]:
                x = block(x)  # (B, N, C)
            patches = self.norm(x[:, -h * w :])  # (B, h * w, C)
            maps.append(patches.unflatten(1, (h, w)).permute(0, 3, 1, 2))  # (B, C, h, w)
        return maps

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.forward_intermediates(images, [self.size.depth])


class IgnoredGlobal:
    """Replaces the classes that a full training checkpoint has pickled, so that none of their code runs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_weights(file: Path) -> dict[str, Any]:
    if file.suffix == ".safetensors":
        return load_file(file)
    unsafe_globals = ["argparse.Namespace", "numpy.dtype", "numpy.core.multiarray.scalar"]
    unsafe_globals.append("numpy._core.multiarray.scalar")  # its path from NumPy 2 on
    if zipfile.is_zipfile(file):
        unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals([(IgnoredGlobal, name) for name in unsafe_globals]):
        return torch.load(file, "cpu", weights_only=True)


def convert_to_official_layout(saved: dict[str, Any]) -> dict[str, Tensor]:
    if "segshot_format" in saved:
        raise ValueError("it is a segshot checkpoint")
    saved = next((saved[key] for key in ("teacher", "state_dict", "model") if key in saved), saved)
    if any(name.startswith(("embeddings.", "dinov2.")) for name in saved):
        raise ValueError("it is in transformers' layout")
    state = {}
    for name, tensor in saved.items():
        name = name.removeprefix("teacher.").removeprefix("module.").removeprefix("backbone.")
        name = re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", name)  # DINOv2's training keeps the blocks in chunks
        if not name.startswith(UNUSED_PREFIXES):
            state[name] = tensor.float()
    if "reg_token" in state:  # timm's register model has already added the class position to the class token
        state["register_tokens"] = state.pop("reg_token")
        state["pos_embed"] = F.pad(state["pos_embed"], (0, 0, 1, 0))
    return state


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


def vit(name: str = "dinov2", weights: str | Path | None = None, in_channels: int = 3) -> ViT:
    """Return the pretrained model `name`. Without a `weights` file, torch.hub downloads one once."""
    size = SIZES[name]
    url = f"https://huggingface.co/timm/{size.repo}/resolve/main/model.safetensors"
    cached = Path(torch.hub.get_dir(), "checkpoints", f"{size.repo}.safetensors")
    downloaded = None if weights else download_weights(url, cached)
    with torch.device("meta"):  # skips a random initialization that takes longer than loading
        model = ViT(size)
    try:
        model.load_state_dict(convert_to_official_layout(downloaded or read_weights(Path(weights or ""))), assign=True)
    except Exception as error:
        cause = " ".join(str(error).split())[:160]
        message = f"--weights {weights} cannot be loaded in place of {url} ({cause}).\n{EXPECTED_WEIGHTS}"
        raise OSError(message) from error
    if in_channels != 3:
        model.adapt_in_channels(in_channels)
    return model
