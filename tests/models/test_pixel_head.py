import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from models import pixel_head
from models.pixel_head import (
    Example,
    PixelHeadTrainer,
    apply_filter_bank,
    assign_pseudo_labels,
    compute_loss,
    sample_at_pixels,
)


def make_example(labels):
    """`labels` has a label, or 255, for each patch of 4 px."""
    pixels = labels.repeat_interleave(4, 0).repeat_interleave(4, 1).byte()
    return Example(torch.randn(1, 3, *pixels.shape), torch.randn(1, 6, *labels.shape), pixels)


@pytest.mark.parametrize("held_out_indices", [[], [0]])
def test_coarse_logits_equal_scikit_learn_ridge(held_out_indices):
    labels = torch.tensor([0, 0, 1, 2, 255])[torch.randint(5, (3, 4, 5))]
    examples = list(map(make_example, labels))
    x = torch.cat([example.features[0].flatten(1).T for example in examples]).numpy()
    design = np.c_[(x - x.mean(0)) / (x.std(0) + pixel_head.EPS), np.full(60, pixel_head.BIAS_INPUT)]
    y = labels.flatten().clamp(max=3).numpy()
    weights = (np.bincount(y) ** -1.0 * [1, 1, 1, 0])[y] * (np.arange(60) >= 20 * len(held_out_indices))
    oracle = Ridge(pixel_head.RIDGE_PENALTY, fit_intercept=False).fit(design, np.eye(4)[y, :3], weights / weights.sum())
    actual = PixelHeadTrainer(examples, 2).fit(held_out_indices).ridge(torch.from_numpy(x))
    np.testing.assert_allclose(actual, pixel_head.RIDGE_TARGET * oracle.predict(design), atol=1e-4)


def test_prototype_scores_on_hand_computed_case():
    """Label 0 has two orthogonal patches, label 1 has the third, and label 2 is absent."""
    features = torch.tensor([[2.0, 0, -1], [0, 5, 0]]).view(1, 2, 1, 3)
    logits = 20 * torch.tensor([[1.0, 1, 0], [0, 0, 1], [0, 0, 0]]).view(1, 3, 1, 3)
    expected = torch.tensor([[0.5**0.5, 0.5**0.5, -(0.5**0.5)], [-1, 0, 1], [0, 0, 0]])
    torch.testing.assert_close(pixel_head.score_image_prototypes(features, logits)[0, :, 0], expected)


def test_color_scores_on_hand_computed_case():
    """Label 1 has all 50 bright cells but 10, and none of the 50 dark ones."""
    images = torch.tensor([0.0, 1]).repeat_interleave(50).expand(1, 3, 1, 100)
    is_object = (torch.arange(100) >= 60).float()
    scores = pixel_head.score_image_colors(images, torch.stack([1 - is_object, is_object]).view(1, 2, 1, 100))
    areas = torch.tensor([0.6, 0.4])
    posteriors = (torch.tensor([10, 40]) + areas / 3) / (50 + 1 / 3)
    expected = (posteriors / areas).log() + pixel_head.CLASS_AREA_EXPONENT * areas.log()
    torch.testing.assert_close(scores[0, :, 0, 55], expected)


def test_filter_bank_matches_opencv_and_numpy():
    image = torch.randn(1, 3, 30, 40)
    color = cv2.GaussianBlur(image[0].permute(1, 2, 0).numpy(), (11, 11), 1.6, borderType=cv2.BORDER_REPLICATE)
    y, x = np.gradient(color.mean(2))
    hessian = np.stack([np.stack(np.gradient(y), 2), np.stack(np.gradient(x), 2)], 2)
    expected = np.dstack([color, np.hypot(y, x), np.linalg.eigvalsh(hessian)[..., ::-1]])
    np.testing.assert_allclose(
        apply_filter_bank(image, 1, 1.6)[0, :6].permute(1, 2, 0)[2:-2, 2:-2], expected[2:-2, 2:-2], atol=1e-5
    )


@pytest.mark.parametrize("chunk_pixels", [pixel_head.CHUNK_PIXELS, 3 * 28])
def test_dense_forward_equals_mlp_on_sampled_pixels(monkeypatch, chunk_pixels):
    monkeypatch.setattr(pixel_head, "CHUNK_PIXELS", chunk_pixels)
    example = make_example(torch.randint(3, (5, 7)))
    head = PixelHeadTrainer([example], 2).fit()
    coarse_maps, log_probabilities = head.compute_coarse_logits(
        example.image, example.features, None, pixel_head.apply_softmax
    )
    inputs = pixel_head.compute_mlp_inputs(example.image, coarse_maps, log_probabilities)
    rows = sample_at_pixels(inputs, torch.arange(20 * 28), (20, 28))
    prior = F.interpolate(log_probabilities, (20, 28), mode="bilinear")[0].flatten(1).T
    expected = prior.softmax(1).lerp((prior + head.rest(head.first(rows))).softmax(1), pixel_head.MLP_WEIGHT)
    torch.testing.assert_close(head(example.image, example.features)[0].flatten(1).T, expected, atol=1e-4, rtol=0)


def test_loss_on_hand_computed_case():
    target = torch.tensor([[1.0, 1, 0], [0, 0, 1]])
    loss = compute_loss(torch.zeros(2, 3), target, torch.tensor([2.0, 2, 1]), torch.tensor([0.5, 0.5]))
    assert loss == pytest.approx(np.log(2) + 1 - (5 / 7.5 + 2 / 4.5) / 2)


def test_pseudo_labels_follow_color_beside_thin_objects():
    """The prior gives every pixel to the line. A tenth has its color, and the rest has that of the background."""
    prior = torch.tensor([[0.02, 0.98]]).repeat(100, 1)
    likelihood = torch.tensor([[1, 0.3]] * 90 + [[0.01, 1]] * 10)
    assert (prior * likelihood).argmax(1).all()
    assert assign_pseudo_labels(prior, likelihood, torch.tensor([True, True])).tolist() == [0] * 90 + [1] * 10
