"""DIaM (arXiv 2211.14126), the paper's baseline: the linear classifier is adapted anew for each query.

Losses are taken on the feature grid, with nearest labels. The query's labels, its ignored pixels too, are never read.
Shapes: B queries, E episodes, N patches, C channels, h w grid, K classes.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from models.segmenter.layers import label_maps
from models.segmenter.masks import IGNORE_INDEX, resize_mask

from .adaptation import adjust_prediction, check_finite
from .protocol import EpisodeId, Method, QueryBatch, QueryImage, Task

STEPS = 100
PRIOR_STEP = 10  # the prior is the model's own estimate, taken at the start and again at this step
SUPPORT_WEIGHT = 100
DISTILLATION_WEIGHT = 100
ONE_SHOT_BACKGROUND_WEIGHT = 0.01
BACKGROUND_WEIGHT = 0.15
# The loss's curvature grows with the features' squared norm, so no one learning rate suits all encoders.
LR_TIMES_SQUARED_NORM = 2
EPS = 1e-10
SUPPORT_CACHE_SIZE = 2  # for each run
MAX_SUPPORT_LOGITS = 2**26  # over the queries that are adapted at once; it bounds the memory


@torch.enable_grad()
def adapt(
    classifier: nn.Conv2d,
    supports: Tensor,
    labels: Tensor,
    queries: Tensor,
    shots: int,
    lr: float | None = None,
    step_count: int = STEPS,
) -> Tensor:
    """Return the logits (B, E, K, N) of `queries` (B, C, N), each from its own copy of the adapted `classifier`.

    `supports` are each episode's patches (E, N, C). `labels` (E, N, 1 + novel classes) are one-hot, or 0 for padding.
    """
    B = len(queries)
    E = len(supports)
    base_count = classifier.out_channels
    novel_count = labels.shape[2] - 1
    patch_counts = labels.sum((1, 2))  # (E,)
    targets = (labels.mT / patch_counts[:, None, None]).contiguous()  # (E, 1 + novel classes, N)
    targets[:, 0] *= ONE_SHOT_BACKGROUND_WEIGHT if shots == 1 else BACKGROUND_WEIGHT
    lrs = lr or LR_TIMES_SQUARED_NORM * patch_counts / supports.square().sum((1, 2))

    base_weight = classifier.weight.detach().flatten(1)
    base_bias = classifier.get_parameter("bias").detach()[:, None]
    base_log_probabilities = (base_weight @ queries + base_bias).log_softmax(1)[:, None]  # (B, 1, base classes, N)
    prototypes = F.normalize(labels[..., 1:].mT @ supports, dim=2)
    weight = torch.cat([base_weight.expand(E, -1, -1), prototypes], 1).repeat(B, 1, 1, 1).requires_grad_()
    bias = F.pad(base_bias, (0, 0, 0, novel_count)).repeat(B, E, 1, 1).requires_grad_()

    def classify_queries() -> Tensor:
        return torch.einsum("bekc,bcn->bekn", weight, queries) + bias

    optimizer = torch.optim.SGD([weight, bias], lr=1, fused=True)  # each episode's loss carries its own rate
    for step in range(step_count):
        support_log_probabilities = (torch.einsum("bekc,enc->bekn", weight, supports) + bias).log_softmax(2)
        cross_entropy = -(targets * adjust_prediction(support_log_probabilities, novel_count, dim=2)).sum((2, 3))

        log_probabilities = classify_queries().log_softmax(2)  # (B, E, K, N)
        probabilities = log_probabilities.exp()
        entropy = -(probabilities * log_probabilities).sum(2).mean(2)
        marginal = probabilities.mean(3) + EPS  # (B, E, K)
        if step in (0, PRIOR_STEP):
            prior = marginal.detach()
        divergence = (marginal * (marginal / prior).log()).sum(2)

        # To the base model, novel objects are background.
        background, base, novel = log_probabilities.split([1, base_count - 1, novel_count], 2)
        merged = torch.cat([torch.cat([background, novel], 2).logsumexp(2, keepdim=True), base], 2)
        distillation = (merged.exp() * (merged - base_log_probabilities)).sum(2).mean(2)

        losses = SUPPORT_WEIGHT * cross_entropy + entropy + divergence + DISTILLATION_WEIGHT * distillation  # (B, E)
        (lrs * losses).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    check_finite([weight, bias])
    return classify_queries().detach()


def load_support_patches(task: Task, episode_id: EpisodeId) -> tuple[Tensor, Tensor]:
    """Return the labeled patches (N, C) of a support set, and their one-hot labels (N, 1 + novel classes)."""
    model = task.model
    patches = []
    labels = []
    for support in task.supports(episode_id):
        feature_maps, mask = task.load(support)
        with model.autocast(model.device):
            [embedded] = model.decoder.embed(feature_maps)
        _, h, w = embedded.shape
        patch_labels = torch.from_numpy(resize_mask(mask, (w, h))).flatten().to(model.device)
        is_labeled = patch_labels != IGNORE_INDEX
        patches.append(embedded.flatten(1).T[is_labeled].float())
        labels.append(F.one_hot(patch_labels[is_labeled].long(), 1 + len(task.novel)).float())
    return torch.cat(patches), torch.cat(labels)


def get_schedule(task: Task) -> tuple[float | None, int]:
    """Without --lr, the learning rate follows each support set's features."""
    return task.lr, task.steps or STEPS


def prepare(task: Task) -> Method:
    classifier = task.model.decoder.classifier
    shots = len(task.supports(EpisodeId(0, 0))) // len(task.novel)
    cache_size = SUPPORT_CACHE_SIZE * len(task.episodes_by_run)
    get_supports = functools.lru_cache(cache_size)(functools.partial(load_support_patches, task))

    @functools.lru_cache(1)
    def adapt_to_batch(batch: QueryBatch, *episode_ids: EpisodeId) -> Tensor:
        """Return logits (B, E, K, h, w)."""
        supports, labels = (pad_sequence(list(x), batch_first=True) for x in zip(*map(get_supports, episode_ids)))
        logits_per_query = labels[..., 0].numel() * len(task.dataset.classes)
        chunks = batch.embedded.flatten(2).float().split(max(1, MAX_SUPPORT_LOGITS // logits_per_query))
        logits = [adapt(classifier, supports, labels, queries, shots, *get_schedule(task)) for queries in chunks]
        return torch.cat(logits).unflatten(3, batch.embedded.shape[2:])

    def predict(query: QueryImage, episode_ids: list[EpisodeId]) -> list[Tensor]:
        return list(label_maps(adapt_to_batch(query.batch, *episode_ids)[query.batch_index], query.size).split(1))

    return predict
