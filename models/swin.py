"""Swin Transformer encoder (arXiv 2103.14030) as segmentation uses it: any height and width, and a map from each stage.

Loads timm's ImageNet weights, the official .pth files, and the backbone of an MMSegmentation checkpoint.

    encoder = swin("swin-t").eval()               # or swin("swin-b", weights="swin_base_patch4_window7_224_22k.pth")
    maps = encoder(torch.randn(1, 3, 333, 500))   # four maps, fine to coarse
    encoder.channels, encoder.strides             # [96, 192, 384, 768], [4, 8, 16, 32]

Shapes: B batch, C channels, H W pixels, h w grid, N tokens.
"""

import functools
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
from torch.utils.checkpoint import checkpoint

PATCH = 4
WINDOW = 7
SHIFT = WINDOW // 2
HEAD_SIZE = 32
MLP_RATIO = 4
STAGES = 4
EXPECTED_WEIGHTS = "Pass timm's, the official or MMSegmentation's state dict, or a run's best.pt as --init."
MASKED = -100.0  # added to the attention scores of masked pairs of tokens


class Size(NamedTuple):
    repo: str
    width: int
    depths: tuple[int, ...]


SIZES = {
    "swin-t": Size("swin_tiny_patch4_window7_224.ms_in1k", 96, (2, 2, 6, 2)),
    "swin-s": Size("swin_small_patch4_window7_224.ms_in1k", 96, (2, 2, 18, 2)),
    "swin-b": Size("swin_base_patch4_window7_224.ms_in22k", 128, (2, 2, 18, 2)),
}


def build_shift_mask(rows: int, columns: int, shift: int, device: torch.device) -> Tensor:
    """Return the attention bias (windows, 1, 49, 49) that separates the tokens which the roll has wrapped around."""
    h = rows * WINDOW
    w = columns * WINDOW
    rolled_rows = torch.arange(h, device=device) >= h - shift
    rolled_columns = torch.arange(w, device=device) >= w - shift
    regions = 2 * rolled_rows[:, None] + rolled_columns  # (h, w)
    regions = regions.view(rows, WINDOW, columns, WINDOW).transpose(1, 2)
    regions = regions.reshape(-1, 1, WINDOW**2, 1)
    return MASKED * (regions != regions.mT)


get_shift_mask = functools.lru_cache(4 * STAGES)(build_shift_mask)


def compute_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    if not bias.requires_grad:
        return F.scaled_dot_product_attention(q, k, v, bias[None])
    # Not every fused kernel gives the bias a gradient, and PyTorch's fallback takes more operators than this.
    scores = torch.add(bias, q @ k.mT, alpha=HEAD_SIZE**-0.5)
    return scores.softmax(-1, dtype=v.dtype) @ v  # it sums in fp32 inside; autocast would also copy to that


class WindowAttention(nn.Module):
    """(B, h, w, C) -> (B, h, w, C): attention within 7x7 windows, after padding the map and rolling it by `shift`."""

    relative_position_index: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_SIZE
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        offsets = 2 * WINDOW - 1  # along one axis, between two tokens of a window
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn(offsets**2, self.heads))
        position_ids = (offsets * torch.arange(WINDOW)[:, None] + torch.arange(WINDOW)).flatten()
        index = position_ids[:, None] - position_ids + position_ids[-1]  # (49, 49)
        self.register_buffer("relative_position_index", index, persistent=False)

    def forward(self, x: Tensor, shift: int) -> Tensor:
        B, h, w, C = x.shape
        x = F.pad(x, (0, 0, 0, -w % WINDOW, 0, -h % WINDOW))
        rows = x.shape[1] // WINDOW
        columns = x.shape[2] // WINDOW
        if shift:
            x = x.roll((-shift, -shift), (1, 2))

        # Windows join the heads' axis, so that one bias serves the whole batch.
        qkv = self.qkv(x).view(B, rows, WINDOW, columns, WINDOW, 3, self.heads, HEAD_SIZE)
        qkv = qkv.permute(5, 0, 1, 3, 6, 2, 4, 7)
        q, k, v = qkv.reshape(3, B, -1, WINDOW**2, HEAD_SIZE)  # (B, windows * heads, 49, 32) each
        bias = F.embedding(self.relative_position_index, self.relative_position_bias_table)  # (49, 49, heads)
        bias = bias.permute(2, 0, 1).expand(rows * columns, -1, -1, -1)  # (windows, heads, 49, 49)
        if shift:
            make_mask = build_shift_mask if torch.compiler.is_compiling() else get_shift_mask
            bias = bias + make_mask(rows, columns, shift, x.device)
        x = compute_attention(q, k, v, bias.flatten(0, 1).to(q.dtype))  # (B, windows * heads, 49, 32)

        x = x.view(B, rows, columns, self.heads, WINDOW, WINDOW, HEAD_SIZE)
        x = x.permute(0, 1, 4, 2, 5, 3, 6).reshape(B, rows * WINDOW, columns * WINDOW, C)
        if shift:
            x = x.roll((shift, shift), (1, 2))
        return self.proj(x[:, :h, :w].contiguous())  # (B, h, w, C)


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, MLP_RATIO * width)
        self.fc2 = nn.Linear(MLP_RATIO * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))  # (B, h, w, C)


class Block(nn.Module):
    def __init__(self, width: int, shift: int, drop_path: float) -> None:
        super().__init__()
        self.shift = shift
        self.drop_path = drop_path
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = Mlp(width)

    def add_residual(self, x: Tensor, branch: Tensor) -> Tensor:
        """Return x + branch, with stochastic depth."""
        if not self.training or not self.drop_path:
            return x + branch
        keep_probability = 1 - self.drop_path
        keep_mask = branch.new_empty(x.shape[0], 1, 1, 1).bernoulli_(keep_probability)
        return torch.add(x, branch * keep_mask, alpha=1 / keep_probability)

    def forward(self, x: Tensor) -> Tensor:
        x = self.add_residual(x, self.attn(self.norm1(x), self.shift))  # (B, h, w, C)
        return self.add_residual(x, self.mlp(self.norm2(x)))  # (B, h, w, C)


class PatchMerging(nn.Module):
    """(B, h, w, C) -> (B, h / 2, w / 2, 2 * C), rounded up."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        B, h, w, C = x.shape
        if h % 2 or w % 2:
            x = F.pad(x, (0, 0, 0, w % 2, 0, h % 2))
        x = x.reshape(B, (h + 1) // 2, 2, (w + 1) // 2, 2, C)
        x = x.permute(0, 1, 3, 4, 2, 5).flatten(3)  # (B, h / 2, w / 2, 4 * C)
        return self.reduction(self.norm(x))


class Stage(nn.Module):
    def __init__(self, width: int, drop_paths: list[float], has_downsample: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, SHIFT if i % 2 else 0, rate) for i, rate in enumerate(drop_paths))
        self.downsample = PatchMerging(width) if has_downsample else nn.Identity()


class Swin(nn.Module):
    """(B, 3, H, W) -> the four stages' (B, C, h, w). Set `checkpointing` to trade time for memory in training."""

    def __init__(self, size: Size, drop_path: float = 0.3, in_channels: int = 3) -> None:
        super().__init__()
        self.channels = [size.width * 2**i for i in range(STAGES)]
        self.strides = [PATCH * 2**i for i in range(STAGES)]
        self.checkpointing = False
        projection = nn.Conv2d(in_channels, size.width, PATCH, PATCH)
        self.patch_embed = nn.ModuleDict({"proj": projection, "norm": nn.LayerNorm(size.width)})
        self.layers: Any = nn.ModuleList()
        last_block = sum(size.depths) - 1
        for i, width in enumerate(self.channels):
            first_block = sum(size.depths[:i])
            drop_paths = [drop_path * (first_block + j) / last_block for j in range(size.depths[i])]
            self.layers.append(Stage(width, drop_paths, has_downsample=i < STAGES - 1))
            self.add_module(f"norm{i}", nn.LayerNorm(width))

    def adapt_in_channels(self, in_channels: int) -> None:
        """Make the RGB first layer take `in_channels`. As in timm, its filters repeat, scaled to keep their sum."""
        conv: Any = self.patch_embed["proj"]
        repeated = conv.weight.detach()[:, torch.arange(in_channels) % 3] * (3 / in_channels)
        conv.weight = nn.Parameter(repeated if in_channels > 1 else conv.weight.detach().sum(1, keepdim=True))
        conv.in_channels = in_channels

    def forward(self, images: Tensor) -> list[Tensor]:
        H, W = images.shape[2:]
        images = F.pad(images, (0, -W % PATCH, 0, -H % PATCH))
        x = self.patch_embed["proj"](images.contiguous(memory_format=torch.channels_last))  # (B, C, h, w)
        x = self.patch_embed["norm"](x.permute(0, 2, 3, 1))  # (B, h, w, C)
        maps = []
        for i, stage in enumerate(self.layers):
            x = x.to(images.dtype)  # under autocast, the residual stream stays in full precision
            for block in stage.blocks:
                x = checkpoint(block, x, use_reentrant=False) if self.checkpointing and self.training else block(x)
            norm = getattr(self, f"norm{i}")
            maps.append(norm(x).permute(0, 3, 1, 2))  # (B, C, h, w)
            x = stage.downsample(x)  # (B, h / 2, w / 2, 2 * C)
        return maps


class IgnoredGlobal:
    """Replaces the classes that MMSegmentation's files have pickled, so that none of their code runs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_weights(file: Path) -> dict[str, Any]:
    if file.suffix == ".safetensors":
        return load_file(file)
    unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipfile.is_zipfile(file) else []
    with torch.serialization.safe_globals([(IgnoredGlobal, name) for name in unsafe_globals]):
        return torch.load(file, "cpu", weights_only=True)


MMSEGMENTATION_NAMES = {
    "stages.": "layers.",
    "w_msa.": "",
    "ffn.layers.0.0": "mlp.fc1",
    "ffn.layers.1": "mlp.fc2",
    "projection": "proj",
}
UNUSED_KEYS = re.compile(r"^(head|norm|decode_head|auxiliary_head)\.|relative_position_index|attn_mask")


def convert_to_official_layout(state: dict[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for name, tensor in state.items():
        name = name.removeprefix("backbone.")
        if name.startswith("stages.") and "downsample" in name:
            # MMSegmentation's nn.Unfold runs through (channel, row, column), and ours through (column, row, channel).
            tensor = tensor.unflatten(-1, (-1, 2, 2)).transpose(-3, -1).flatten(-3)
        elif "layers.3.downsample.norm.bias" in state:  # timm keeps a merge under the next stage
            name = re.sub(r"\d(?=\.downsample)", lambda stage: str(int(stage[0]) - 1), name)
        for old_name, new_name in MMSEGMENTATION_NAMES.items():
            name = name.replace(old_name, new_name)
        if not UNUSED_KEYS.search(name):
            converted[name] = tensor
    return converted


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


def swin(name: str = "swin-t", weights: str | Path | None = None, in_channels: int = 3) -> Swin:
    """Return the pretrained model `name`. Without a `weights` file, torch.hub downloads one once."""
    size = SIZES[name]
    url = f"https://huggingface.co/timm/{size.repo}/resolve/main/model.safetensors"
    cached = Path(torch.hub.get_dir(), "checkpoints", f"{size.repo}.safetensors")
    downloaded = None if weights else download_weights(url, cached)
    model = Swin(size)
    fresh_norms = {key: tensor for key, tensor in model.state_dict().items() if key.startswith("norm")}
    try:
        saved: dict[str, Any] = downloaded or read_weights(Path(weights or ""))
        state = saved.get("model", saved.get("state_dict", saved))
        model.load_state_dict(fresh_norms | convert_to_official_layout(state))
    except Exception as error:
        cause = " ".join(str(error).split())[:160]
        message = f"--weights {weights} cannot be loaded in place of {url} ({cause}).\n{EXPECTED_WEIGHTS}"
        raise OSError(message) from error
    if in_channels != 3:
        model.adapt_in_channels(in_channels)
    return model
