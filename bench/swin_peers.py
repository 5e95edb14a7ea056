"""SSformer as it is usually built: a library's Swin, a plain decoder and full-size logits."""

from itertools import accumulate
from typing import Any

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn
from torchvision.transforms import v2

from models import swin
from models.mlp_decoder import MLPDecoder
from models.segmenter.masks import IGNORE_INDEX
from models.segmenter.network import MEAN, STD

PEERS = ("timm", "torchvision", "transformers")


def run_plain_decoder(head: Any, maps: list[Tensor]) -> Tensor:
    """The decoder in the paper's order: upsample, concatenate, fuse."""
    finest, *coarser = (conv(x) for conv, x in zip(head.convs, maps))
    levels = [finest, *(F.interpolate(x, finest.shape[2:], mode="bilinear") for x in coarser)]
    return head.classify(head.fusion_conv(torch.cat(levels, 1)))


class Peer(nn.Module):
    """(B, 3, H, W) -> (B, K, H, W), with random weights."""

    def __init__(self, library: str, enc: str, num_classes: int, crop: int) -> None:
        super().__init__()
        self.library = library
        size = swin.SIZES[enc]
        channels = [size.width << i for i in range(4)]
        heads = [width // swin.HEAD_SIZE for width in channels]
        self.encoder: Any
        settings: dict[str, Any]
        if library == "timm":
            settings = {"img_size": crop, "strict_img_size": False, "drop_path_rate": 0.3}
            self.encoder = timm.create_model(size.repo, features_only=True, **settings)
        elif library == "torchvision":
            model = torchvision.models.SwinTransformer([4, 4], size.width, size.depths, heads, [7, 7], 4, 0, 0, 0.3)
            self.encoder = model.features
        else:
            settings = {"embed_dim": size.width, "depths": size.depths, "num_heads": heads, "drop_path_rate": 0.3}
            self.encoder = transformers.SwinBackbone(transformers.SwinConfig(out_indices=[1, 2, 3, 4], **settings))
        has_own_norms = library == "transformers"
        self.norms = nn.ModuleList([] if has_own_norms else map(nn.LayerNorm, channels))
        self.head = MLPDecoder(channels, num_classes)

    def encode(self, x: Tensor) -> list[Tensor]:
        if self.library == "transformers":
            return self.encoder(x).feature_maps
        if self.library == "timm":
            stages = self.encoder(x)
        else:  # after the input, each stage is a merge and then its blocks
            stages = list(accumulate(self.encoder, lambda x, layer: layer(x), initial=x))[2::2]
        return [norm(stage).permute(0, 3, 1, 2) for norm, stage in zip(self.norms, stages)]

    def forward(self, images: Tensor) -> Tensor:
        return F.interpolate(run_plain_decoder(self.head, self.encode(images)), images.shape[2:], mode="bilinear")

    def compute_loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(images), labels.long(), ignore_index=IGNORE_INDEX)


NORMALIZE = v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
