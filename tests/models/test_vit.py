import argparse
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from models import vit
from tests.helpers import TINY, compute_relative_error, load_or_skip, perturb_parameters, raise_on_call


@pytest.mark.parametrize("name", ["dino", "dinov2-s", "dinov2", "dinov2-reg"])
@torch.no_grad()
def test_vit_matches_timm_with_real_weights(name):
    encoder, size = load_or_skip(lambda: vit.vit(name)), vit.SIZES[name]
    file = Path(torch.hub.get_dir(), "checkpoints", f"{size.repo}.safetensors")
    oracle = timm.create_model(size.repo, num_classes=0).eval()
    oracle.load_state_dict(load_file(file))
    images = torch.randn(1, 3, size.grid * size.patch, size.grid * size.patch)  # timm resizes positions its own way
    expected = oracle.forward_features(images)[:, oracle.num_prefix_tokens :]
    assert compute_relative_error(encoder(images)[0].flatten(2).mT, expected) < 1e-4


def test_large_vit_has_timms_parameters():
    with torch.device("meta"):
        models = vit.ViT(vit.SIZES["dinov2-l"]), timm.create_model(vit.SIZES["dinov2-l"].repo)
    actual, expected = ({name: x.shape for name, x in model.state_dict().items()} for model in models)
    assert actual == expected


@pytest.mark.parametrize("registers", [0, 4])
@torch.no_grad()
def test_vit_matches_transformers_on_an_odd_grid(registers):
    """Given the official positions, as transformers resizes them another way where there are no registers."""
    from transformers import Dinov2WithRegistersConfig, Dinov2WithRegistersModel

    encoder = perturb_parameters(vit.ViT(vit.Size("", 64, 0, grid=6, registers=registers)))
    config = Dinov2WithRegistersConfig(
        hidden_size=64, num_hidden_layers=0, num_attention_heads=1, image_size=84, patch_size=14
    )
    config.num_register_tokens = registers
    oracle = Dinov2WithRegistersModel(config).eval()
    oracle.embeddings.patch_embeddings.projection = encoder.patch_embed["proj"]
    oracle.embeddings.position_embeddings, oracle.layernorm = encoder.pos_embed, encoder.norm
    if not registers:
        table = encoder.pos_embed[:, 1:].reshape(1, 6, 6, 64).permute(0, 3, 1, 2)
        table = F.interpolate(table, scale_factor=(3.1 / 6, 5.1 / 6), mode="bicubic").flatten(2).mT
        oracle.embeddings.interpolate_pos_encoding = lambda *_: torch.cat([encoder.pos_embed[:, :1], table], 1)
    images = torch.randn(2, 3, 42, 70)
    expected = oracle(images).last_hidden_state[:, 1 + registers :].unflatten(1, (3, 5)).permute(0, 3, 1, 2)
    assert compute_relative_error(encoder(images)[0], expected) < 1e-5


def test_official_pth_files_load(monkeypatch):
    monkeypatch.setitem(vit.SIZES, "dinov2-reg", size := vit.Size("", 64, 1, registers=4))
    state = perturb_parameters(vit.ViT(size)).state_dict()
    torch.save(state | {"mask_token": torch.zeros(1, 64)}, "official.pth")
    torch.testing.assert_close(vit.vit("dinov2-reg", "official.pth").state_dict(), state)


@pytest.mark.parametrize("zipped", [True, False])
def test_dinos_full_checkpoint_gives_its_teacher(tiny_models, zipped):
    teacher, student = (perturb_parameters(vit.ViT(TINY["dino"])).state_dict() for _ in range(2))
    saved = {
        "teacher": {f"backbone.{name}": x for name, x in teacher.items()} | {"head.last_layer.weight_g": torch.ones(3)},
        "student": {f"module.backbone.{name}": x for name, x in student.items()},
        "args": argparse.Namespace(arch="vit_base"),
        "optimizer": {"param_groups": [{"lr": np.float64(0.1)}]},
    }
    torch.save(saved, "full.pth", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(vit.vit("dino", "full.pth").state_dict(), teacher)


def test_positions_are_resized_once_until_the_weights_change(monkeypatch):
    encoder, other = (perturb_parameters(vit.ViT(TINY["dinov2"])).requires_grad_(False) for _ in range(2))
    images = torch.randn(1, 3, 28, 42)
    expected = other(images)
    calls = raise_on_call(monkeypatch, F, "interpolate", None)
    encoder(images), encoder(images)
    assert len(calls) == 1
    encoder.load_state_dict(other.state_dict())
    torch.testing.assert_close(encoder(images), expected)
    assert encoder.double()(images.double())[0].dtype == torch.float64
    encoder.requires_grad_()(images.double())[0].square().sum().backward()
    assert encoder.pos_embed.grad[0, 1:].any()
