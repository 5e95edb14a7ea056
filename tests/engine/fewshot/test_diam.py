import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from engine.fewshot import diam


@pytest.mark.parametrize(("shots", "lr"), [(1, 1e-3), (5, None)])
def test_diam_is_sgd_on_its_four_losses(shots, lr, monkeypatch):
    """The oracle works on probabilities, with torch's optimizer and KL divergence."""
    classifier, supports, query = torch.nn.Conv2d(6, 3, 1), torch.randn(40, 6), torch.randn(30, 6)
    monkeypatch.setattr(diam, "LR_TIMES_SQUARED_NORM", 1e-3 * supports.square().sum(1).mean().item() / (2 if lr else 1))
    labels = torch.arange(40) % 3
    layer = torch.nn.Linear(6, 5)
    rows = [F.normalize(supports[labels == label].mean(0), dim=0) for label in (1, 2)]
    layer.weight.data = torch.vstack([classifier.weight.data[:, :, 0, 0], *rows])
    layer.bias.data = torch.cat([classifier.bias.data, torch.zeros(2)])
    frozen, optimizer = layer(query)[:, :3].softmax(1).detach(), torch.optim.SGD(layer.parameters(), 1e-3)
    for step in range(100):
        s, q = layer(supports).softmax(1), layer(query).softmax(1)
        aligned, weights = (
            torch.column_stack([s[:, :3].sum(1), s[:, 3:]]),
            torch.tensor([0.01 if shots == 1 else 0.15, 1, 1]),
        )
        if step in (0, 10):
            prior = q.mean(0).detach()
        old = torch.column_stack([q[:, 0] + q[:, 3:].sum(1), q[:, 1:3]])
        loss = 100 * F.nll_loss(aligned.log(), labels, weights, reduction="none").mean()
        loss += torch.special.entr(q).sum(1).mean() + F.kl_div(prior.log(), q.mean(0), reduction="sum")
        optimizer.zero_grad()
        (loss + 100 * F.kl_div(frozen.log(), old, reduction="batchmean")).backward()
        optimizer.step()
    queries = torch.stack([torch.randn(30, 6), query]).mT  # the other query in the batch must not matter
    episodes = pad_sequence([torch.randn(45, 6), supports], batch_first=True)  # nor a larger episode
    one_hot = pad_sequence([F.one_hot(torch.arange(45) % 3), F.one_hot(labels)], batch_first=True).float()
    actual = diam.adapt(classifier, episodes, one_hot, queries, shots, lr=lr)[1, 1].T
    torch.testing.assert_close(actual, layer(query).detach(), atol=1e-4, rtol=0)
