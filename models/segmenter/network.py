"""The encoder-decoder that the papers train, its tables of parts, its preprocessing, and device helpers.

No pass reads a tensor's values from Python, so it never synchronizes with a GPU, and it compiles and exports whole.
Shapes: B batch, C channels, H W pixels, h w grid, K classes.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from .. import swin, vit
from ..linear import LinearDecoder
from ..mask_transformer import MaskTransformer
from ..matcher import Matcher
from ..mlp_decoder import MLPDecoder
from ..upernet import UPerNet
from ..vit import ViT
from .files import InputError
from .layers import stack_edge_padded

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
AMPERE = 8  # the first CUDA compute capability with bf16
OLDER_CUDA = (
    "pip's default torch needs driver 580, and a card newer than a V100. For others, install torch and torchvision "
    "with --index-url https://download.pytorch.org/whl/cu126. "
)
GPU_BATCH_PIXELS = 32 * 448**2
CPU_BATCH_PIXELS = 8 * 448**2
DETAIL_RATIO = 1.5  # an image this much larger than its input has finer edges than the encoder sees,
DETAIL_SCALE = 2  # and the matcher's probabilities are smoothed along them at this scale
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
PYRAMID_MAPS = [-2, -1]  # the last stage alone is too coarse


def select_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.ones(1, device=name).device  # runs a kernel, which this build may lack for an older card
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        advice = OLDER_CUDA if name.startswith("cuda") else ""
        raise InputError(
            f"there is no device {name} that torch can use here ({cause}).\n{advice}Try --device cpu."
        ) from error


def select_precision(device: torch.device) -> str:
    """Return the fastest precision on `device`. Without hardware support, bf16 is many times slower than fp32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= AMPERE else "fp16"
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return "bf16"
    return "fp32"


def get_max_batch_size(device: torch.device, size: tuple[int, int]) -> int:
    """Return how many inputs of `size` make one batch when no gradient is computed."""
    pixel_count = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    return max(1, pixel_count // (size[0] * size[1]))


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copy `x` to `device`, asynchronously on CUDA. On MPS an asynchronous copy may read freed memory."""
    if device.type == "cuda" and x.is_cpu:
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


class Encoder(NamedTuple):
    pretrained: Callable[[str, str | Path | None], Any]  # from its name and a local weights file, if any
    untrained: Callable[[str], Any]
    frozen: bool  # if not, it trains with its decoder, and checkpoints hold it


class Decoder(NamedTuple):
    build: Callable[[list[int], int], Any]  # from the encoder's channels and the number of classes
    reads_pyramid: bool  # and so gives logits on the finest map's grid, not on the last one's
    methods: tuple[str, ...] = ("paper", "diam")  # of gfss.py, among those that train a part of the decoder
    default_recipe: str = "paper"  # of train_base.py


def import_resnet() -> Any:
    from .. import resnet  # importing torchvision takes two seconds

    return resnet


RESNET = Encoder(lambda *args: import_resnet().resnet(*args), lambda name: import_resnet().ResNet(name), frozen=False)
ENCODERS = {
    **dict.fromkeys(["resnet34", "resnet50"], RESNET),
    **dict.fromkeys(vit.SIZES, Encoder(vit.vit, lambda name: vit.ViT(vit.SIZES[name]), frozen=True)),
    **dict.fromkeys(swin.SIZES, Encoder(swin.swin, lambda name: swin.Swin(swin.SIZES[name]), frozen=False)),
}
DECODERS = {
    "linear": Decoder(LinearDecoder, reads_pyramid=False),
    "upernet": Decoder(UPerNet, reads_pyramid=True),
    "mask": Decoder(MaskTransformer, reads_pyramid=False, methods=("paper", "tokens"), default_recipe="fast"),
    "mlp": Decoder(MLPDecoder, reads_pyramid=True),
}


class Resizer(NamedTuple):
    """The rule that gives an image's size at the network's input."""

    size: int | None  # of the long side; None keeps the original size
    long_side: int | None = None  # if set, the image is fitted inside long_side x size instead
    size_divisor: int = 1  # both sides are rounded to a multiple of this
    scale: float = 1
    band_count: int | None = None  # if set, that many bands follow red, green and blue; see bands.py
    band_statistics: list[list[float]] | None = None

    def compute_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the resized (width, height)."""
        if self.size is None:
            ratio = 1.0
        elif self.long_side:
            ratio = min(self.long_side / max(width, height), self.size / min(width, height))
        else:
            ratio = self.size / max(width, height)
        divisor = self.size_divisor
        scale = self.scale * (ratio / divisor)
        return max(1, round(width * scale)) * divisor, max(1, round(height * scale)) * divisor

    def compute_detail_size(self, width: int, height: int) -> tuple[int, int] | None:
        """Return the size for the matcher's second edge-aware smoothing, or None if the image is too small for one."""
        if max(width, height) > DETAIL_RATIO * max(self.compute_size(width, height)):
            return self._replace(scale=self.scale * DETAIL_SCALE).compute_size(width, height)
        return None

    @property
    def resampling(self) -> Image.Resampling:
        return Image.Resampling.BILINEAR if self.long_side else Image.Resampling.BICUBIC

    def resize(self, image: Image.Image, size: tuple[int, int]) -> np.ndarray:
        """Return uint8 (H, W, 3), or with bands float32 (H, W, 3 + `band_count`)."""
        pixels = np.asarray(image.resize(size, self.resampling))
        if not self.band_count:
            return pixels
        from . import bands  # RGB images never need it

        bands.check_band_count(image, self.band_count)
        return bands.append_bands(pixels, image, self.resampling, self.band_statistics)


def normalize_images(pixels: Tensor) -> Tensor:
    """(..., H, W, C) -> (..., C, H, W). Any channels after red, green and blue stay as they are."""
    images = pixels.movedim(-1, -3).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for channel, mean, std in zip(images.unbind(-3), MEAN, STD):
        channel.sub_(255 * mean).div_(255 * std)
    return images


def upload_images(resized: np.ndarray, device: torch.device) -> Tensor:
    """Map `resized` pixels (B, H, W, C) to normalized images (B, C, H, W) on `device`."""
    return normalize_images(to_device(torch.from_numpy(resized), device))


def compute_fingerprint(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(module.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


class EncoderDecoder(nn.Module):
    """Normalized images (B, 3, H, W) -> logits (B, K, h, w). Call it under autocast.

    A ViT is frozen unless `train_encoder` is set. Any other encoder trains with the decoder.
    """

    def __init__(
        self,
        enc: str,
        dec: str,
        classes: list[str],
        size: int = 448,
        weights: str | Path | None = None,
        device: str | None = None,
        precision: str | None = None,
        pretrained: bool = True,
        train_encoder: bool = False,
    ) -> None:
        super().__init__()
        target_device = select_device(device)
        encoder = ENCODERS[enc].pretrained(enc, weights) if pretrained else ENCODERS[enc].untrained(enc)
        reads_pyramid = DECODERS[dec].reads_pyramid
        if reads_pyramid and len(encoder.channels) == 1:
            raise InputError(f"{dec} needs a pyramid of maps, and {enc} gives one map. Use --dec linear or mask.")
        self.encoder: Any = encoder
        self.decoder: Any = DECODERS[dec].build(encoder.channels, len(classes))
        self.matcher: Matcher | None = None
        self.stride: int = encoder.strides[0] if reads_pyramid else encoder.strides[-1]  # of the logits
        self.precision = precision or select_precision(target_device)
        self.dtype = PRECISIONS[self.precision]

        # What a checkpoint records beside the weights
        self.enc = enc
        self.dec = dec
        self.classes = list(classes)
        self.weights = str(Path(weights).resolve()) if weights else None
        self.size = size
        self.long_side: int | None = None  # see Resizer
        self.crop: int | None = None  # the side of a training crop, where it is not `size`
        self.bands: tuple[int, ...] | None = None  # of a TIFF, that serve as red, green and blue
        self.band_statistics: list[list[float]] | None = None  # set if the encoder takes all of an image's bands
        self.trained_on: dict[str, Any] = {}

        self.frozen = ENCODERS[enc].frozen and not train_encoder
        self.encoder_id = compute_fingerprint(encoder) if self.frozen else None
        if self.frozen:
            self.freeze(encoder)
            if isinstance(encoder, ViT):
                encoder.to(self.dtype)
        self.to(target_device).eval()

    @property
    def device(self) -> torch.device:
        return next(self.decoder.parameters()).device

    @property
    def band_count(self) -> int | None:
        """The number of bands that every image must have, or None if three of any image are used."""
        return len(self.band_statistics[0]) if self.band_statistics else None

    def set_band_statistics(self, statistics: list[list[float]] | None) -> None:
        if statistics and not self.band_statistics:
            self.encoder.adapt_in_channels(len(statistics[0]))
        self.band_statistics = statistics

    def select_encoder_channels(self, images: Tensor) -> Tensor:
        return images[:, 3:] if self.band_statistics else images[:, :3]

    def train(self, mode: bool = True) -> "EncoderDecoder":
        super().train(mode)
        if self.frozen:
            self.encoder.eval()
        return self

    def freeze(self, module: nn.Module) -> None:
        """Disable the gradients of `module`, and cast its linear layers once, which autocast would do on each call."""
        module.requires_grad_(False)
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                layer.to(self.dtype)

    def get_trainable_modules(self) -> nn.ModuleDict:
        """Return the modules that training changes, which are those that a checkpoint stores."""
        modules = nn.ModuleDict({"decoder": self.decoder})
        if not self.frozen:
            modules["encoder"] = self.encoder
        return modules

    def get_resizer(self, scale: float = 1) -> Resizer:
        size_divisor = 1 if self.long_side else self.encoder.strides[-1]  # whole patches need no padding
        return Resizer(self.size, self.long_side, size_divisor, scale, self.band_count, self.band_statistics)

    def rescale(self, size: int) -> None:
        if self.long_side:
            self.long_side = self.long_side * size // self.size
        self.size = size

    def autocast(self, device: torch.device, enabled: bool = True) -> AbstractContextManager:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(device.type, self.dtype, enabled)

    def autocast_encoder(self, device: torch.device) -> AbstractContextManager:
        """A frozen ViT is stored in `dtype`, and autocast would cast its tokens to fp32 and back in every block."""
        return self.autocast(device, enabled=not (self.frozen and isinstance(self.encoder, ViT)))

    def encode(self, images: Tensor) -> list[Tensor]:
        """Map images (B, 3, H, W) to feature maps (B, C, h, w) in `dtype`."""
        with self.autocast_encoder(images.device):
            return [x.to(self.dtype) for x in self.encoder(self.select_encoder_channels(images))]

    def encode_unpadded(self, images: Tensor, image_sizes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Encode a padded batch without its padding, as the feature cache would, and pad the feature maps."""
        maps_by_index: dict[int, tuple[Tensor, ...]] = {}
        for H, W in dict.fromkeys(map(tuple, image_sizes)):
            indices = [index for index, size in enumerate(image_sizes) if tuple(size) == (H, W)]
            feature_maps = self.encode(torch.stack([images[index, :, :H, :W] for index in indices]))
            maps_by_index.update(zip(indices, zip(*feature_maps)))
        return [stack_edge_padded(level) for level in zip(*(maps_by_index[index] for index in range(len(images))))]

    @property
    def matcher_map_indices(self) -> list[int]:
        """The feature maps that the matcher reads. A matcher as wide as the last map was trained on it alone."""
        channels = self.encoder.channels
        is_narrow = self.matcher is not None and len(self.matcher.mean) == channels[-1]
        return [-1] if is_narrow or len(channels) == 1 else PYRAMID_MAPS

    def select_matcher_features(self, feature_maps: list[Tensor]) -> Tensor:
        """Return (B, C, h, w). Several maps are concatenated on the finest one's grid, each at unit length."""
        selected = [feature_maps[index] for index in self.matcher_map_indices]
        if len(selected) == 1:
            return selected[0]
        grid = selected[0].shape[2:]
        return torch.cat([F.normalize(F.interpolate(x.float(), grid, mode="bilinear")) for x in selected], 1)

    def forward(
        self, inputs: Tensor, image_sizes: Sequence[Sequence[int]] | None = None, is_encoded: bool = False
    ) -> Tensor:
        """`inputs` are images or, with `is_encoded`, cached features. `image_sizes` has each (H, W) before padding."""
        if is_encoded:
            feature_maps = [inputs]
        elif self.frozen and image_sizes:
            feature_maps = self.encode_unpadded(inputs, image_sizes)
        else:
            feature_maps = self.encode(inputs)
        if not (image_sizes and isinstance(self.decoder, MaskTransformer)):
            return self.decoder(feature_maps)
        padding_mask = torch.ones(len(inputs), *feature_maps[-1].shape[2:], dtype=torch.bool)
        for is_padding, (H, W) in zip(padding_mask, image_sizes):
            is_padding[: H // self.stride, : W // self.stride] = False
        return self.decoder(feature_maps, to_device(padding_mask, inputs.device))
