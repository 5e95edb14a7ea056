import pytest
import torch

from engine.fewshot.protocol import summarize_runs
from engine.metric import ConfusionMatrix


def confusion(target, prediction, num_classes):
    result = ConfusionMatrix(num_classes)
    result.add(torch.tensor([target], dtype=torch.uint8), torch.tensor([prediction], dtype=torch.uint8))
    return result


def test_iou_on_hand_computed_case():
    scores = confusion([0, 0, 0, 1, 1, 255, 255], [0, 0, 1, 1, 2, 3, 0], 4).compute_metrics(list("abcd"))
    assert scores["iou"] == pytest.approx({"a": 200 / 3, "b": 100 / 3, "c": 0, "d": None})
    assert (scores["miou"], scores["pixel_accuracy"]) == pytest.approx((100 / 3, 60))


def test_iou_pools_pixels_over_images_without_overflow():
    pooled = confusion([199] * 3, [199] * 3, 200)
    pooled.add(torch.tensor([[199]], dtype=torch.uint8), torch.tensor([[0]], dtype=torch.uint8))
    assert pooled.compute_iou()[199] == 75


def test_out_of_range_label_raises():
    with pytest.raises(ValueError, match="label 7"):
        confusion([0, 7], [0, 0], 3).compute_iou()


def test_base_and_novel_means_exclude_background():
    first = confusion([0, 0, 1, 1, 2, 3], [0, 3, 1, 0, 2, 3], 4)  # IoU: 33, 50, 100 and 50
    scores = summarize_runs([first, confusion([0, 1, 2, 3], [0, 1, 2, 3], 4)], list("abcd"), base_count=3)
    assert (scores["base"], scores["novel"], scores["mean"]) == (87.5, 75, 81.25)
    assert scores["std"]["novel"] == pytest.approx(50 / 2**0.5)
    assert scores["iou"]["b"] == 75
