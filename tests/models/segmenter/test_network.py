import numpy as np
import pytest
import torch
import torch.nn.functional as F

from engine.metric import ConfusionMatrix
from models.segmenter.compositing import composite_labels
from models.segmenter.forward import compute_score_maps
from models.segmenter.layers import label_maps
from tests.helpers import make_synthetic_supports


@pytest.mark.parametrize("seed", range(8))
def test_label_map_is_the_argmax_of_the_upsampled_logits(seed):
    rng = np.random.default_rng(seed)
    K, h, w, H, W = (int(rng.integers(1, limit)) for limit in (256, 30, 30, 500, 500))
    K, H, W = [(255, 600, 500), (3, 9, 9), (K, H, W)][min(seed, 2)]
    logits = torch.randn(K, h, w) + seed * torch.randn(K, 1, w)
    upsampled = F.interpolate(logits[None], (H, W), mode="bilinear")[0]
    chosen = upsampled.gather(0, label_maps(logits[None], (H, W)).long())[0]
    torch.testing.assert_close(chosen, upsampled.amax(0), atol=1e-4, rtol=0)


@pytest.fixture(params=["old and added", "added alone"])
def extended(short_graph, model, request):
    model.add_classes(*make_synthetic_supports(range(10), [3]), ["three"])
    model.add_classes(*make_synthetic_supports(range(5), [1, 2]), ["one", "bus"], quick=True)
    assert model.added[0].head
    if request.param == "added alone":
        model.drop_base_classes()
    return model, torch.cat([model.preprocess(image) for image in make_synthetic_supports([15, 6, 12], [])[0]])


@torch.no_grad()
def test_forward_argmax_equals_composite_labels(extended):
    model, images = extended
    scores = model(images)
    labels, _ = composite_labels(compute_score_maps(model, images, model.keeps_base, model.added), scores.shape[2:])
    assert scores.shape[1] == len(model.classes) and torch.equal(scores.argmax(1), labels.long())
    assert {"one", "bus", "three"} <= {model.classes[label] for label in labels.unique()}
    torch.testing.assert_close(scores, torch.cat([model(image[None]) for image in images]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("extended", ["old and added"], indirect=True)
@torch.no_grad()
def test_segmenter_compiles_fullgraph_and_exports_with_dynamic_batch(extended):
    model, images = extended
    expected = model(images)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(images), expected)
    exported = torch.export.export(model, (images[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.testing.assert_close(exported.module()(images), expected)


@torch.no_grad()
def test_prediction_and_metric_run_on_meta_device(extended):
    """On the meta device there are none, so nothing here can wait for a GPU."""
    model, images = extended
    images = images.to("meta")
    labels, _ = composite_labels(
        compute_score_maps(model.to("meta"), images, model.keeps_base, model.added, images), (300, 400)
    )
    ConfusionMatrix(len(model.classes), "meta").add(labels, labels)
    assert labels.shape == (3, 300, 400)
