import numpy as np
import pytest
import torch
import torch.nn.functional as F

import train_base
from engine import cell_targets
from engine.cell_targets import count_class_pixels
from engine.train.pixel_loss import sum_cross_entropy
from tests.helpers import compute_relative_error


def test_count_class_pixels_on_hand_computed_case():
    labels = torch.zeros(1, 14, 14, dtype=torch.int64)
    labels[0, :7, 4:9], labels[0, 13] = 1, 255
    assert count_class_pixels(labels, 2, 14).tolist() == [[[[28, 35], [42, 42]], [[21, 14], [0, 0]]]]


@pytest.mark.parametrize("stride", [4, 14, 16, 32])
def test_count_class_pixels_preserves_totals(stride):
    labels = torch.tensor([0, 0, 0, 0, 2, 255])[torch.randint(6, (2, 3 * stride, 5 * stride))]
    expected = [[(image_labels == label).sum() for label in range(3)] for image_labels in labels]
    assert count_class_pixels(labels, 3, stride).sum((2, 3)).tolist() == expected


@pytest.mark.parametrize("label_smoothing", [0, 0.1])
def test_base_loss_on_single_pixels_equals_cross_entropy(monkeypatch, label_smoothing):
    monkeypatch.setattr(cell_targets, "CELL_SIZE", 1)
    labels, logits = torch.tensor([0, 1, 2, 255])[torch.randint(4, (2, 42, 70))], torch.randn(2, 3, 3, 5)
    upsampled = F.interpolate(logits, (42, 70), mode="bilinear")
    expected = F.cross_entropy(upsampled, labels, ignore_index=255, label_smoothing=label_smoothing)
    torch.testing.assert_close(train_base.compute_loss(logits, labels, label_smoothing), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3), (torch.float64, 1e-5)])
@pytest.mark.parametrize("size", [(28, 36), (25, 31)])
def test_matrix_product_upsampling_equals_interpolation(dtype, tolerance, size):
    torch.manual_seed(0)
    logits = (4 * torch.randn(2, 150, 7, 9)).to(dtype).requires_grad_()
    labels = torch.randint(150, (2, *size)).masked_fill(torch.rand(2, *size) < 0.2, 255).byte()
    plain = logits.detach().float().requires_grad_()
    loss, expected = (sum_cross_entropy(x, labels) for x in (logits, plain))
    (loss + expected).backward()
    assert loss.dtype == torch.float32 and compute_relative_error(loss, expected) < tolerance
    assert compute_relative_error(logits.grad.float(), plain.grad) < tolerance


@pytest.mark.parametrize("size", [(28, 36), (14, 18), (21, 27), (28, 35)])
def test_compiled_pixel_loss_equals_the_plain_one(size):
    logits = torch.randn(2, 5, 7, 9, requires_grad=True)
    labels = torch.randint(5, (2, *size)).masked_fill(torch.rand(2, *size) < 0.2, 255)
    actual = torch.compile(sum_cross_entropy, backend="eager", dynamic=False, fullgraph=True)(logits, labels)
    expected = F.cross_entropy(F.interpolate(logits, size, mode="bilinear"), labels, ignore_index=255, reduction="sum")
    assert compute_relative_error(actual, expected) < 1e-5
    assert compute_relative_error(*(torch.autograd.grad(x, logits)[0] for x in (actual, expected))) < 1e-5


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_pixel_loss_and_gradient_equal_cross_entropy(checkpointing, seed):
    rng = np.random.default_rng(seed)
    K, h, w, H, W = (int(rng.integers(2, limit)) for limit in (200, 12, 12, 50, 50))
    logits = (10 ** (seed % 3) * torch.randn(2, K, h, w)).requires_grad_()
    labels = torch.randint(K, (2, H, W)).masked_fill(torch.rand(2, H, W) < 0.2, 255)
    expected = F.cross_entropy(
        F.interpolate(logits, (H, W), mode="bilinear"), labels, ignore_index=255, reduction="sum"
    )
    loss = sum_cross_entropy(logits, labels, checkpointing)
    assert compute_relative_error(loss, expected) < 1e-5
    assert compute_relative_error(*(torch.autograd.grad(x / 7, logits)[0] for x in (loss, expected))) < 1e-4
