import logging
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision.models.swin_transformer import ShiftedWindowAttention
from transformers import SwinBackbone, SwinConfig

from models import Segmenter, swin
from models.mlp_decoder import MLPDecoder
from tests.helpers import TINY_SWIN, compute_relative_error, load_or_skip, perturb_parameters, save_weights

STAGES = ["stage1", "stage2", "stage3", "stage4"]


def share_weights(encoder, size):
    """transformers' backbone, computing with our parameters."""
    heads = [width // 32 for width in encoder.channels]
    oracle = SwinBackbone(SwinConfig(embed_dim=size.width, depths=size.depths, num_heads=heads, out_features=STAGES))
    oracle.swin.embeddings.patch_embeddings.projection = encoder.patch_embed["proj"]
    oracle.swin.embeddings.norm = encoder.patch_embed["norm"]
    for i, (stage, layer) in enumerate(zip(oracle.swin.encoder.layers, encoder.layers)):
        oracle.hidden_states_norms[STAGES[i]] = getattr(encoder, f"norm{i}")
        if i < 3:
            stage.downsample.norm, stage.downsample.reduction = layer.downsample.norm, layer.downsample.reduction
        for expected, block in zip(stage.blocks, layer.blocks):
            expected.layernorm_before, expected.layernorm_after = block.norm1, block.norm2
            expected.mlp.fc1, expected.mlp.fc2 = block.mlp.fc1, block.mlp.fc2
            attention = expected.attention
            attention.relative_position_bias.relative_position_bias_table = block.attn.relative_position_bias_table
            attention.o_proj = block.attn.proj
            for part, linear in enumerate((attention.q_proj, attention.k_proj, attention.v_proj)):
                linear.forward = lambda x, qkv=block.attn.qkv, part=part: qkv(x).chunk(3, -1)[part]
    return oracle.eval()


@torch.no_grad()
def test_swin_matches_transformers_with_real_weights():
    encoder = load_or_skip(swin.swin).eval()
    oracle = load_or_skip(
        lambda: SwinBackbone.from_pretrained("microsoft/swin-tiny-patch4-window7-224", out_features=STAGES)
    )
    images = torch.randn(1, 3, 149, 262)
    for x, expected in zip(encoder(images), oracle.eval()(images).feature_maps, strict=True):
        assert compute_relative_error(x, expected) < 1e-4


@pytest.mark.parametrize("name", ["swin-s", "swin-b"])
@torch.no_grad()
def test_larger_swins_match_transformers(name):
    encoder, images = swin.Swin(swin.SIZES[name]).eval(), torch.randn(1, 3, 61, 90)
    with torch.device("meta"):
        state = timm.create_model(swin.SIZES[name].repo).state_dict()
    shapes = {key: x.shape for key, x in encoder.state_dict().items() if not key.startswith("norm")}
    assert shapes == {key: x.shape for key, x in swin.convert_to_official_layout(state).items()}
    assert (
        compute_relative_error(encoder(images)[3], share_weights(encoder, swin.SIZES[name])(images).feature_maps[3])
        < 1e-4
    )


@pytest.mark.parametrize("shape", [(9, 9), (113, 75), (28, 224)])
def test_swins_maps_and_gradients_match_transformers(shape):
    encoder, images = perturb_parameters(swin.Swin(TINY_SWIN), 0.1), torch.randn(2, 3, *shape)
    outputs = encoder(images), share_weights(encoder, TINY_SWIN)(images).feature_maps
    directions = [torch.randn_like(x) for x in outputs[1]]
    gradients = (torch.autograd.grad(maps, list(encoder.parameters()), directions) for maps in outputs)
    for x, expected in (*zip(*outputs), *zip(*gradients)):
        assert compute_relative_error(x, expected) < 1e-3
    with torch.no_grad():  # the fused kernel
        assert compute_relative_error(encoder(images)[3], outputs[1][3]) < 1e-4


def test_stochastic_depth_drops_whole_images_and_keeps_the_mean():
    block = swin.Block(32, shift=0, drop_path=0.4)
    added = block.add_residual(torch.ones(4000, 2, 1, 1), torch.full((4000, 2, 1, 1), 0.6))
    assert added.unique().tolist() == pytest.approx([1, 2]) and torch.equal(added[:, 0], added[:, 1])
    assert added.mean() == pytest.approx(1.6, abs=0.03)


@pytest.mark.parametrize("decoder", ["mlp", "upernet"])
def test_model_trains_after_it_predicted_in_inference_mode(tiny_models, decoder):
    model, images = Segmenter("swin-t", decoder, ["a", "b"], device="cpu"), torch.randn(2, 3, 68, 92)
    with torch.inference_mode():
        model(images)
    model.train()(images).sum().backward()
    assert model.encoder.patch_embed["proj"].weight.grad.any()


def test_official_layout_loads(tiny_models):
    state = perturb_parameters(swin.Swin(TINY_SWIN)).state_dict()
    classifier = {key: x for key, x in state.items() if not key.startswith("norm")}
    classifier |= {
        "norm.weight": torch.ones(256),
        "head.bias": torch.ones(9),
        "layers.0.blocks.1.attn_mask": torch.ones(1),
    }
    torch.save({"model": classifier}, "official.pth")
    loaded = swin.swin("swin-t", "official.pth")
    assert torch.equal(loaded.layers[0].downsample.norm.bias, state["layers.0.downsample.norm.bias"])
    assert not loaded.norm3.bias.any()
    del classifier["layers.2.blocks.1.norm1.bias"]
    with pytest.raises(OSError, match="Missing"):
        torch.save({"model": classifier}, "short.pth")
        swin.swin("swin-t", "short.pth")


def test_ssformer_has_the_papers_parameter_count():
    with torch.device("meta"):
        encoder = swin.Swin(swin.SIZES["swin-b"])
        model = nn.Sequential(encoder, MLPDecoder(encoder.channels, 150))
    assert sum(parameter.numel() for parameter in model.parameters()) == 87_539_790


class UnfoldSSformer(nn.Module):
    """MMSegmentation's names and its nn.Unfold merge, around torchvision's attention. It shares no code with ours."""

    def __init__(self, size, num_classes):
        super().__init__()

        def group(**parts):
            return nn.ModuleDict(parts)

        def block(c, shift):
            attention = group(w_msa=ShiftedWindowAttention(c, [7, 7], [shift, shift], c // 32))
            layers = nn.Sequential(nn.Sequential(nn.Linear(c, 4 * c), nn.GELU()), nn.Linear(4 * c, c))
            return group(norm1=nn.LayerNorm(c), attn=attention, norm2=nn.LayerNorm(c), ffn=group(layers=layers))

        def conv(c):
            layer = nn.Sequential()
            for name, part in {
                "conv": nn.Conv2d(c, 256, 1, bias=False),
                "bn": nn.BatchNorm2d(256),
                "_": nn.ReLU(),
            }.items():
                layer.add_module(name, part)
            return layer

        widths = [size.width * 2**i for i in range(4)]
        stages = [
            group(blocks=nn.ModuleList(block(c, j % 2 * 3) for j in range(n))) for c, n in zip(widths, size.depths)
        ]
        for stage, c in zip(stages, widths[:3]):
            stage["downsample"] = group(norm=nn.LayerNorm(4 * c), reduction=nn.Linear(4 * c, 2 * c, bias=False))
        embed = group(projection=nn.Conv2d(3, size.width, 4, 4), norm=nn.LayerNorm(size.width))
        norms = {f"norm{i}": nn.LayerNorm(c) for i, c in enumerate(widths)}
        self.backbone = group(patch_embed=embed, stages=nn.ModuleList(stages), **norms)
        convs = nn.ModuleList(map(conv, widths))
        self.decode_head = group(convs=convs, fusion_conv=conv(1024), conv_seg=nn.Conv2d(256, num_classes, 1))

    def forward(self, images):
        embed, maps = self.backbone.patch_embed, []
        x = embed.norm(embed.projection(images).permute(0, 2, 3, 1))
        for i, stage in enumerate(self.backbone.stages):
            for block in stage.blocks:
                x = x + block.attn.w_msa(block.norm1(x))
                x = x + block.ffn.layers(block.norm2(x))
            maps.append(self.backbone[f"norm{i}"](x).permute(0, 3, 1, 2))
            if i < 3:
                padded = F.pad(x.permute(0, 3, 1, 2), (0, x.shape[2] % 2, 0, x.shape[1] % 2))
                x = stage.downsample.reduction(stage.downsample.norm(nn.Unfold(2, stride=2)(padded).mT))
                x = x.unflatten(1, (padded.shape[2] // 2, -1))
        head = self.decode_head
        levels = [F.interpolate(conv(x), maps[0].shape[2:], mode="bilinear") for conv, x in zip(head.convs, maps)]
        return head.conv_seg(head.fusion_conv(torch.cat(levels, 1)))


class UnsafePickle:
    def __reduce__(self):
        return logging.FileHandler, ("ran",)


@torch.no_grad()
def test_checkpoint_in_mmsegmentations_layout_gives_the_same_output(tiny_models):
    oracle, images = perturb_parameters(UnfoldSSformer(TINY_SWIN, 3)), torch.randn(1, 3, 236, 300)
    meta = {"CLASSES": ("wall", "bed ", "sky"), "hook_msgs": {"best_score": np.float64(0.4)}, "other": UnsafePickle()}
    torch.save({"state_dict": oracle.state_dict(), "meta": meta}, "published.pth")
    model = Segmenter.load("published.pth", device="cpu", precision="fp32")
    assert compute_relative_error(model(images), oracle(images)) < 1e-4
    assert model.classes == ["wall", "bed", "sky"]
    assert model.predict(Image.new("RGB", (90, 20))).size == (90, 20)
    assert not Path("ran").exists()
    for file in ("published.pth", save_weights(oracle, Path("published.safetensors"))):
        torch.testing.assert_close(swin.swin("swin-t", file).state_dict(), model.encoder.state_dict())
