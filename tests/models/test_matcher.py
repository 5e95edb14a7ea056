import numpy as np
import pytest
import torch
import torch.nn.functional as F

from models.matcher import (
    CONTEXT_FEATURES,
    MATCH_FEATURES,
    Matcher,
    compute_context_features,
    compute_edge_weights,
    compute_probabilities,
)


def test_whitening_normalizes_within_class_variance_and_ignores_background():
    features, shares = torch.randn(3000, 6) @ torch.randn(6, 6), F.one_hot(torch.arange(3000) % 3).float()[:, 1:]
    features[::3, 0] += 50 * torch.randn(1000)
    features[1::3] += 9
    matcher = Matcher(6, 2)
    matcher.fit_statistics(features, shares)
    within = np.cov(features[1::3].T) + np.cov(features[2::3].T)
    product = (matcher.whitening @ matcher.whitening.T).numpy() @ (6 * within / within.trace() + 0.7 * np.eye(6))
    np.testing.assert_allclose(product / product[0, 0], np.eye(6), atol=1e-3)
    patches = F.normalize(matcher.whiten(features.T[..., None]))
    torch.testing.assert_close(patches.T @ patches / 3000, matcher.spread.diag(), atol=1e-4, rtol=0)


def test_probe_equals_weighted_ridge_without_ignored_pixels():
    matcher, features, labels = Matcher(8, 1), torch.randn(8, 5, 7), torch.tensor([0, 0, 0, 0, 1, 2, 255]).expand(5, 7)
    bank = matcher.build_bank([matcher.prepare_support(features, labels, 2)])
    x, y = F.normalize(features[..., :6].flatten(1).T).numpy(), labels[:, :6].flatten().numpy()
    weights = np.array([0.75, 1.5, 1.5])[y]  # as 1 / sqrt(area), with a mean of 1
    rows = np.vstack([x * weights[:, None] ** 0.5, (1 - (x.mean(0) ** 2).sum()) ** 0.5 * np.eye(8)])
    targets = np.vstack([np.eye(3)[y] * weights[:, None] ** 0.5, np.zeros((8, 3))])
    np.testing.assert_allclose(bank.probe.T, np.linalg.lstsq(rows, targets, rcond=None)[0], atol=1e-5)


def test_match_features_on_hand_computed_case():
    matcher, labels = Matcher(3, 1), torch.tensor([[0, 1, 2]])
    bank = matcher.build_bank([matcher.prepare_support(torch.eye(3)[:, None], labels, 2)])
    [inputs] = matcher.compute_match_features(
        matcher.prepare_query(torch.tensor([[0.0, 0.6, 0.8], [0.6, 0.8, 0]]).T[None, :, None]), bank
    )
    expected = {"prototype": [[0.6, 0.8], [0.8, 0]], "nearest": [[0.6, 0.8], [0.8, 0]]}
    for name, values in (expected | {"nearest other": [[0.8, 0.6], [0.6, 0.8]]}).items():
        torch.testing.assert_close(inputs[..., MATCH_FEATURES.index(name)], torch.tensor(values))
    torch.testing.assert_close(inputs[..., len(MATCH_FEATURES)], torch.tensor([[0.7, 0.4]] * 2))


def test_base_probability_suppresses_only_dissimilar_novel_classes(monkeypatch):
    monkeypatch.setattr("models.matcher.SIMILARITY_RANGE", (2, 3))
    matcher, features = Matcher(2, 1, has_context=False), torch.eye(2)[:, None]
    matcher.base_probe = torch.tensor([[1.0, 0]])
    bank, sure = (
        matcher.build_bank([matcher.prepare_support(features, torch.tensor([[1, 2]]), 2)]),
        torch.tensor([0.0, 30]).view(1, 2, 1, 1),
    )
    change = (
        matcher(matcher.prepare_query(features[None], sure), bank).logits
        - matcher(matcher.prepare_query(features[None]), bank).logits
    )
    torch.testing.assert_close(change[0].exp(), torch.tensor([[[1, 1]], [[0.1, 0.1]]]))


def test_weak_base_classes_are_spurious_in_domain():
    matcher, features = Matcher(3, 2), torch.eye(3)[:, None]
    bank = matcher.build_bank([matcher.prepare_support(features, torch.tensor([[0, 0, 1]]), 1)])
    logits = torch.tensor([[0.05, 0.4, 0], [0.95, 0, 0], [0, 0.6, 1]]).log()[None, :, None]
    assert matcher(matcher.prepare_query(features[None], logits), bank).spurious[0].tolist() == [False, False, True]
    assert not matcher(matcher.prepare_query(-features[None], logits), bank).spurious[0].any()
    matcher.base_probe = torch.eye(3)[:2]  # a timid decoder, in its own domain
    assert not matcher(matcher.prepare_query(features[None], logits), bank).spurious[0].any()


def test_smoothing_aligns_probabilities_with_image_edges():
    image, logits = torch.zeros(1, 3, 42, 84), torch.tensor([5.0, 5, 5, -5, -5, -5]).expand(1, 1, 3, 6)
    assert compute_probabilities(logits, compute_edge_weights(image))[0].argmax(0)[0].sum() == 42 // 3
    image[..., :48] = 2
    probabilities = compute_probabilities(logits, compute_edge_weights(image))[0]
    assert probabilities.argmax(0)[0].sum() == 48 // 3
    torch.testing.assert_close(probabilities.sum(0), torch.ones(14, 28))


def test_context_features_on_hand_computed_case():
    """Two patches are alike and only the first is found; the third is unlike them."""
    matcher, features = Matcher(2, 1), torch.tensor([[[1.0, 1, 0]], [[0, 0, 1]]])
    bank = matcher.build_bank([matcher.prepare_support(features, torch.tensor([[1, 1, 0]]), 1)])
    context = compute_context_features(
        matcher.prepare_query(features[None]), bank, torch.tensor([6.0, -2, -8]).view(1, 3, 1)
    )[0, :, 0]
    expected = {
        "pooled tightly": [2, 2, -8],
        "blurred": [-4 / 3] * 3,
        "query object": [1, 1, 0],
        "best rival": [-8] * 3,
        "attention": np.log([1.6, 1.6, 0.1]),
    }
    for name, values in expected.items():
        assert context[:, CONTEXT_FEATURES.index(name)].tolist() == pytest.approx(list(values), abs=1e-3), name
