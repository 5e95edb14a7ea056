"""gfss.py's adaptation and that of tokens, against plain loops over unpadded images."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gfss
from bench import plain
from bench.operators import count_operators
from engine import cell_targets
from engine.fewshot import adaptation, tokens
from engine.fewshot.protocol import EpisodeId
from models.mask_transformer import Attention
from models.segmenter.network import EncoderDecoder
from tests.helpers import compute_relative_error, perturb_parameters

BASE_COUNT, NOVEL_COUNT, LR, STEPS = 4, 2, 0.05, 8
PARAMETER_NAMES = {
    "linear": {"weight": "classifier.weight", "bias": "classifier.bias"},
    "mask": {"cls_emb": "cls_emb", "weight": "mask_norm.weight", "bias": "mask_norm.bias"},
}


def build_model(dec, precision="fp32"):
    torch.manual_seed(0)
    model = EncoderDecoder("dinov2", dec, list("abcd"), device="cpu", precision=precision)
    model.freeze(perturb_parameters(model.decoder))
    return model


def make_supports(grids, seed=0):
    """Pairs of features and labels, in blocks of 6 px that straddle the cells."""
    rng = np.random.default_rng(seed)
    pairs = []
    for h, w in grids:
        labels = rng.choice([0, 0, 1, 2, 255], (3 * h, 3 * w)).astype(np.uint8).repeat(6, 0).repeat(6, 1)
        pairs.append((torch.from_numpy(rng.normal(size=(1, 64, h, w))).float(), labels[: 14 * h, : 14 * w]))
    return pairs


def load_batch(model, sets, indices=None):
    task = SimpleNamespace(model=model, novel=[1, 2], seed=0, max_grid=(5, 7))
    task.supports = lambda episode_id: sets[episode_id.episode]
    task.load = lambda pair: ([pair[0].to(model.dtype)], pair[1])
    return adaptation.load_supports(task, [EpisodeId(0, index) for index in indices or range(len(sets))])


def grow_decoder(model, seed):
    decoder = copy.deepcopy(model.decoder)
    torch.manual_seed(seed)
    decoder.grow(NOVEL_COUNT)
    return decoder


def compute_unpadded_loss(decoder, pairs):
    """The formula below the paper's Algorithm 1, one image at a time."""
    total = 0
    for features, labels in pairs:
        counts = cell_targets.count_class_pixels(torch.from_numpy(labels).long()[None], 1 + NOVEL_COUNT, 14)
        p = F.interpolate(decoder([features]), counts.shape[2:], mode="bilinear").softmax(1)
        total -= (counts * torch.cat([p[:, :BASE_COUNT].sum(1, keepdim=True), p[:, BASE_COUNT:]], 1).log()).sum()
    return total / sum((labels != 255).sum() for _, labels in pairs)


def assert_same_update(dec, heads, index, initial, expected, tolerance):
    assert heads.keys() == PARAMETER_NAMES[dec].keys()
    for key, name in PARAMETER_NAMES[dec].items():
        before, after = (decoder.get_parameter(name).flatten() for decoder in (initial, expected))
        assert compute_relative_error(heads[key][index].flatten() - before, after - before) < tolerance, name


def test_adjust_prediction_sums_background_and_base_classes():
    probabilities = torch.tensor([[0.1, 0.2, 0.3, 0.15, 0.25]])
    adjusted = adaptation.adjust_prediction(probabilities.log(), novel_count=2, dim=1).exp()
    torch.testing.assert_close(adjusted, torch.tensor([[0.6, 0.15, 0.25]]))


def test_compute_loss_on_hand_computed_case_where_probabilities_underflow():
    logits = torch.tensor([[0.0, 0, 0], [0, 0, 1000]]).view(2, 1, 3, 1, 1)
    background_pixels = torch.tensor([[3.0, 0], [1, 0]]).view(2, 1, 2, 1, 1)
    expected = [-math.log(2 / 3), 1000 - math.log(2)]
    assert gfss.compute_loss(logits, background_pixels).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("dec", ["linear", "mask"])
def test_adaptation_on_single_pixels_equals_the_baseline(tiny_models, monkeypatch, dec):
    monkeypatch.setattr(cell_targets, "CELL_SIZE", 1)
    model, pairs = build_model(dec), make_supports([(3, 5)] * 3)
    supports = load_batch(model, [pairs])
    initial = grow_decoder(model, supports.seeds[0])
    decoder = plain.build_plain_decoder(initial).eval()
    labels = torch.from_numpy(np.stack([y for _, y in pairs])).long()
    labels[(labels == 1) | (labels == 2)] += BASE_COUNT - 1
    step = plain.build_adaptation_step(decoder, torch.cat([x for x, _ in pairs]), labels, BASE_COUNT, LR)
    for _ in range(STEPS):
        step()
    assert_same_update(dec, gfss.adapt(model, supports, LR, STEPS), 0, initial, decoder, 1e-3)


@pytest.mark.parametrize("dec", ["linear", "mask"])
def test_padded_batch_of_sets_equals_each_set_unpadded(tiny_models, dec):
    model = build_model(dec)
    grids = [[(3, 5), (5, 3), (1, 1)], [(2, 7), (3, 3), (4, 2)]]
    sets = [make_supports(set_grids, seed) for seed, set_grids in enumerate(grids)]
    supports = load_batch(model, sets)
    state = copy.deepcopy(model.state_dict())
    heads = gfss.adapt(model, supports, LR, STEPS)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    for index, (pairs, seed) in enumerate(zip(sets, supports.seeds)):
        decoder = grow_decoder(model, seed)
        optimizer = torch.optim.SGD(map(decoder.get_parameter, PARAMETER_NAMES[dec].values()), LR)
        for _ in range(STEPS):
            optimizer.zero_grad()
            compute_unpadded_loss(decoder, pairs).backward()
            optimizer.step()
        assert_same_update(dec, heads, index, grow_decoder(model, seed), decoder, 1e-3)


@pytest.mark.parametrize("dec", ["linear", "mask"])
def test_added_mean_term_is_the_same_in_any_batch(tiny_models, monkeypatch, dec):
    model = build_model(dec)
    sets = [make_supports(grids, seed) for seed, grids in enumerate([[(3, 5)] * 2, [(4, 4), (2, 3)], [(1, 7)] * 2])]
    unchanged = gfss.adapt(model, load_batch(model, sets), LR, STEPS)
    compute_loss = gfss.compute_loss
    monkeypatch.setattr(
        gfss, "compute_loss", lambda logits, counts: compute_loss(logits, counts) + logits.square().mean()
    )
    together = gfss.adapt(model, load_batch(model, sets), LR, STEPS)
    alone = [gfss.adapt(model, load_batch(model, sets, [index]), LR, STEPS) for index in range(3)]
    torch.testing.assert_close(together, {name: torch.cat([heads[name] for heads in alone]) for name in together})
    assert not torch.allclose(together["weight"], unchanged["weight"], atol=1e-3)


@pytest.mark.parametrize("dec", ["linear", "mask"])
def test_operators_in_a_step_do_not_depend_on_sets_or_shapes(tiny_models, dec):
    model = build_model(dec)

    def count_step_operators(sets):
        supports = load_batch(model, sets)
        one, two = (count_operators(lambda n=n: gfss.adapt(model, supports, LR, n)) for n in (1, 2))
        return two - one

    mixed = [make_supports([(3, 5), (5, 3), (2, 7)]), make_supports([(1, 4), (4, 4), (5, 5)])] * 2
    assert count_step_operators(mixed) == count_step_operators([make_supports([(3, 5)] * 3)] * 2) > 0


def test_tokens_equals_the_whole_transformer_with_novel_keys_masked(tiny_models, monkeypatch):
    model = build_model("mask")
    sets = [make_supports(grids, seed) for seed, grids in enumerate([[(3, 5), (4, 2)], [(1, 1), (2, 7)]])]
    supports = load_batch(model, sets)
    heads = tokens.adapt(model, supports, LR, STEPS)
    attend = Attention.attend
    monkeypatch.setattr(
        Attention,
        "attend",
        lambda self, q, k, v, _: attend(self, q, k[:, :, :-NOVEL_COUNT], v[:, :, :-NOVEL_COUNT], None),
    )
    for index, (pairs, seed) in enumerate(zip(sets, supports.seeds)):
        decoder = grow_decoder(model, seed)
        for entries in decoder.mask_norm.parameters():
            entries.data[BASE_COUNT:] = entries.data[1:BASE_COUNT].mean()
        initial = copy.deepcopy(decoder)
        parameters = list(map(decoder.get_parameter, PARAMETER_NAMES["mask"].values()))
        for _ in range(STEPS):
            gradients = torch.autograd.grad(compute_unpadded_loss(decoder, pairs), parameters)
            for parameter, gradient, lr in zip(parameters, gradients, (LR, LR / 10, LR / 10)):
                parameter.data.squeeze()[BASE_COUNT:] -= lr * gradient.squeeze()[BASE_COUNT:]
        for key, name in PARAMETER_NAMES["mask"].items():
            before, after = (x.get_parameter(name).squeeze()[BASE_COUNT:] for x in (initial, decoder))
            assert compute_relative_error(heads[key][index].squeeze() - before, after - before) < 2e-3


@pytest.mark.parametrize("dec", ["linear", "mask"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_adaptation_is_close_to_fp32(tiny_models, dec, precision):
    updates = []
    for model in (build_model(dec, precision), build_model(dec)):
        supports = load_batch(model, [make_supports([(3, 5), (5, 3)])])
        initial, adapted = (gfss.adapt(model, supports, 0.01, steps) for steps in (0, STEPS))
        updates.append({name: adapted[name] - initial[name] for name in initial})
    assert all(compute_relative_error(updates[0][name], updates[1][name]) < 0.1 for name in updates[0])


@pytest.mark.parametrize("dec", ["linear", "mask"])
@pytest.mark.parametrize("label", [1, 255])
def test_supports_without_background_give_no_nan(tiny_models, dec, label):
    model = build_model(dec)
    supports = load_batch(model, [[(torch.randn(1, 64, 2, 2), np.full((28, 28), label, np.uint8))]])
    initial, adapted = (gfss.adapt(model, supports, LR, steps) for steps in (0, 2))
    adaptation.check_finite(adapted.values())
    assert all(torch.equal(adapted[name], initial[name]) for name in initial) == (label == 255)


def test_adaptation_that_diverges_stops(base_checkpoint, run_gfss):
    with pytest.raises(FloatingPointError, match="--lr"):
        run_gfss("--method paper --lr 3e38")
