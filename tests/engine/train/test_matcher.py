import numpy as np
import torch
from PIL import Image

from engine.train import matcher as train_matcher
from models import matcher
from models.segmenter.masks import read_mask
from tests.helpers import have_equal_weights


def test_matcher_mlp_generalizes_to_unseen_classes(run_train_base, run_gfss, monkeypatch):
    monkeypatch.setattr(matcher, "SIMILARITY_RANGE", (2, 3))
    monkeypatch.setattr(train_matcher, "ROUND_COUNT", 8)
    monkeypatch.setattr(train_matcher, "STEP_COUNT", 200)
    run_train_base("--data voc --novel aeroplane,bicycle")
    assert run_gfss("--method match")["methods"]["match"]["novel"] > 60


@torch.no_grad()
def test_input_that_was_constant_in_training_has_no_effect():
    features = torch.stack([torch.randn(500), torch.full((500,), -8.0)], 1)
    rows = train_matcher.Rows(features, (features[:, 0] > 0).float(), torch.ones(500), torch.ones(500).long())
    mlp = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
    train_matcher.fit_mlp(mlp, rows, 0.5, 0, torch.zeros(500))
    as_trained, other_constant, negative = mlp(torch.tensor([[2.0, -8], [2, 3], [-2, -8]]))
    assert as_trained == other_constant > negative


def test_matcher_never_learns_from_novel_or_validation_labels(run_train_base, voc):
    run_train_base("--epochs 1 --out first")
    for path in voc.glob("SegmentationClass/*"):
        mask = read_mask(path)
        Image.fromarray(np.flipud(mask) if "val" in path.name else np.where(mask <= 5, 0, mask)).save(path)
    run_train_base("--epochs 1 --out second")
    assert have_equal_weights("first/best.pt", "second/best.pt")
