import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import UperNetConfig
from transformers.models.upernet.modeling_upernet import UperNetHead

from bench.swin_peers import run_plain_decoder
from models import mask_transformer, upernet
from models.mlp_decoder import MLPDecoder
from models.segmenter.network import DECODERS
from models.upernet import UPerNet
from tests.helpers import compute_relative_error, perturb_parameters


@pytest.mark.parametrize("training", [False, True])
def test_upernet_matches_transformers(training):
    channels = [8, 12, 16, 20]
    oracle = perturb_parameters(UperNetHead(UperNetConfig(hidden_size=24, num_labels=5), channels)).train(training)
    decoder = UPerNet(channels, 5, width=24).train(training)
    decoder.load_state_dict(oracle.state_dict())
    maps = [torch.randn(2, c, h, w) for c, h, w in zip(channels, (27, 14, 7, 4), (37, 19, 10, 5))]
    actual, expected = decoder(maps), oracle(maps)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    for logits in (actual, expected):
        logits.square().sum().backward()
    for name, parameter in oracle.named_parameters():
        assert compute_relative_error(decoder.get_parameter(name).grad, parameter.grad) < 0.01, name


@pytest.mark.parametrize("seed", range(6))
def test_mixing_before_resizing_is_resizing_first(seed):
    h, w, H, W = np.random.default_rng(seed).integers(1, 4 + 3 * seed, 4).tolist()
    x, weight, like = torch.randn(2, 5, h, w), torch.randn(7, 5, 3, 3), torch.empty(1, 1, H, W)
    expected = F.conv2d(F.interpolate(x, (H, W), mode="bilinear"), weight, padding=1)
    assert compute_relative_error(upernet.apply_resized_conv3x3(x, weight, like), expected) < 1e-5


@torch.no_grad()
def test_mask_transformer_matches_one_built_from_torchs_layers():
    decoder, x = perturb_parameters(mask_transformer.MaskTransformer([128], 4)), torch.randn(2, 128, 3, 5)
    tokens = torch.cat([decoder.proj_dec(x.flatten(2).mT), decoder.cls_emb.expand(2, -1, -1)], 1)
    for block in decoder.blocks:
        layer = nn.TransformerEncoderLayer(128, 2, 512, activation="gelu", batch_first=True, norm_first=True).eval()
        layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.attn.qkv.parameters()
        layer.self_attn.out_proj, layer.linear1, layer.linear2 = block.attn.proj, block.mlp.fc1, block.mlp.fc2
        layer.norm1, layer.norm2 = block.norm1, block.norm2
        tokens = layer(tokens)
    patches, classes = decoder.decoder_norm(tokens).split([15, 4], 1)
    cosines = F.cosine_similarity(
        (patches @ decoder.proj_patch)[:, :, None], (classes @ decoder.proj_classes)[:, None], -1
    )
    torch.testing.assert_close(decoder([x]), decoder.mask_norm(cosines).mT.reshape(2, 4, 3, 5), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", DECODERS)
def test_grown_decoder_keeps_its_weights_and_loads_as_a_larger_one(name):
    decoder, maps = perturb_parameters(DECODERS[name].build([64] * 4, 3)), [torch.randn(1, 64, 3, 5)] * 4
    before = {key: x.clone() for key, x in decoder.state_dict().items()}
    decoder.grow(2)
    assert decoder(maps).shape == (1, 5, 3, 5)
    for key, x in decoder.state_dict().items():
        assert torch.equal(x[tuple(map(slice, before[key].shape))], before[key])
    larger = DECODERS[name].build([64] * 4, 5).eval()
    larger.load_state_dict(decoder.state_dict())
    assert torch.equal(larger(maps), decoder(maps))


@pytest.mark.parametrize("training", [False, True])
def test_fusing_before_upsampling_changes_nothing(training):
    head = perturb_parameters(MLPDecoder([8, 12, 16, 20], 5, width=24, dropout=0)).train(training).double()
    maps = [torch.randn(2, c, h, w).double() for c, h, w in zip((8, 12, 16, 20), (27, 14, 7, 4), (37, 19, 10, 5))]
    outputs = head(maps), run_plain_decoder(head, maps)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), list(head.parameters())) for y in outputs))


@torch.no_grad()
def test_padded_mask_transformer_batch_equals_each_map_alone():
    decoder = perturb_parameters(mask_transformer.MaskTransformer([128], 4))
    batch, padding_mask = torch.randn(3, 128, 5, 6), torch.ones(3, 5, 6, dtype=torch.bool)
    grids = [(5, 2), (1, 6), (3, 3)]
    for is_padding, (h, w) in zip(padding_mask, grids):
        is_padding[:h, :w] = False
    for x, logits, (h, w) in zip(batch, decoder([batch], padding_mask), grids):
        torch.testing.assert_close(logits[:, :h, :w], decoder([x[None, :, :h, :w]])[0], atol=1e-4, rtol=0)
