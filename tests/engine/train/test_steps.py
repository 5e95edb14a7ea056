import numpy as np
import torch

from engine.train.steps import sample_batch_indices
from models import Segmenter
from train_base import RECIPES, build_optimizer


def test_epoch_shows_each_image_once_in_a_new_order():
    epochs = [[i for step in range(3 * e, 3 * e + 3) for i in sample_batch_indices(10, 4, step, 0)] for e in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0] != epochs[1]


def test_shape_grouped_batches_cover_each_image_once():
    shapes = np.array([0, 5, 0, 5, -5, 0, 5, 0, 5, 9])
    for epoch in range(3):
        batches = [sample_batch_indices(10, 5, 2 * epoch + step, 0, shapes) for step in range(2)]
        assert sorted(map(sorted, batches)) == [[0, 2, 4, 5, 7], [1, 3, 6, 8, 9]]


def test_first_step_that_fp16_skips_leaves_no_momentum(tiny_models):
    model, scaler = Segmenter("dinov2", "linear", ["a", "b"], device="cpu"), torch.GradScaler("cpu")
    optimizer, bias = build_optimizer(model, RECIPES["paper"], 1.0, None), model.decoder.classifier.bias
    before = bias.detach().clone()
    torch.use_deterministic_algorithms(True)  # which fills uninitialised memory with NaN
    try:
        for factor in (torch.inf, 1):
            scaler.scale(factor * sum(parameter.sum() for parameter in model.decoder.parameters())).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(bias.detach(), before - 1 - 1e-4 * before)
