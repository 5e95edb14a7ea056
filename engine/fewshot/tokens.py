"""Our adaptation of a Mask Transformer: the paper's loss, on the novel class tokens alone.

The novel tokens attend to the patches and to the base tokens, and nothing attends to them. So an image passes through
the base model once, and a step of adaptation takes only the novel tokens through the blocks.
Shapes: S support sets, B images, C channels, h w grid, N tokens, K classes.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from models.mask_transformer import HEAD_SIZE, MaskTransformer, build_key_mask
from models.segmenter.layers import label_maps
from models.segmenter.network import EncoderDecoder

from . import adaptation
from .adaptation import Heads, SupportBatch, adjust_prediction
from .protocol import EpisodeId, Method, QueryBatch, QueryImage, Task

LR = 1.0  # large steps do best; the first one nearly sets the tokens to their supports' means
LR_AFTER_SGD = 0.03  # in a model that SGD trained, large steps cost many base classes
NORM_LR_FACTOR = 0.1  # for the novel entries of the norm across classes
STEPS = 100


class BasePass(NamedTuple):
    """What the novel tokens need of the base model's pass over B images."""

    keys: Tensor  # (B, blocks, heads, N, 64)
    values: Tensor
    patches: Tensor  # (B, h * w, C), of unit length
    base_classes: Tensor  # (B, K, C), of unit length


def run_base_pass(decoder: MaskTransformer, embedded: Tensor, key_mask: Tensor | None = None) -> BasePass:
    B, _, h, w = embedded.shape
    tokens = torch.cat([embedded.flatten(2).mT, decoder.cls_emb.expand(B, -1, -1)], 1)  # (B, N, C)
    all_keys = []
    all_values = []
    for block in decoder.blocks:
        queries, keys, values = block.attn.compute_queries_keys_values(block.norm1(tokens))
        all_keys.append(keys)
        all_values.append(values)
        tokens = tokens + block.attn.attend(queries, keys, values, key_mask)
        tokens = tokens + block.mlp(block.norm2(tokens))
    patches = decoder.project_patches(tokens[:, : h * w]).to(keys.dtype)
    base_classes = decoder.project_classes(tokens[:, h * w :])
    keys, values = (torch.stack(by_block).transpose(0, 1) for by_block in (all_keys, all_values))
    return BasePass(keys, values, patches, base_classes)


def classify(decoder: MaskTransformer, heads: Heads, base_pass: BasePass, key_mask: Tensor | None = None) -> Tensor:
    """Return logits (B, K, h * w), for the base classes and then the novel ones, which are all that `heads` holds."""
    B = len(base_pass.patches)
    heads = adaptation.repeat_heads(heads, B)
    tokens = heads["cls_emb"]  # (B, novel classes, C)
    for block, keys, values in zip(decoder.blocks, base_pass.keys.unbind(1), base_pass.values.unbind(1)):
        queries, _, _ = block.attn.compute_queries_keys_values(block.norm1(tokens))
        # The fused kernel would compute gradients for all the keys and values, and none needs one.
        scores = (queries * HEAD_SIZE**-0.5) @ keys.mT  # (B, heads, novel classes, N)
        if key_mask is not None:
            scores = scores.where(key_mask, -torch.inf)
        attended = scores.softmax(3, dtype=values.dtype) @ values
        tokens = tokens + block.attn.proj(attended.transpose(1, 2).flatten(2))
        tokens = tokens + block.mlp(block.norm2(tokens))
    classes = torch.cat([base_pass.base_classes, decoder.project_classes(tokens)], 1)
    norm = {
        name: torch.cat([base_entries[:, None].expand(B, -1, -1), heads[name]], 1)
        for name, base_entries in decoder.mask_norm.named_parameters()
    }
    return adaptation.normalize_cosines(decoder, decoder.compute_cosines(base_pass.patches, classes), norm)


@torch.enable_grad()
def adapt(model: EncoderDecoder, supports: SupportBatch, lr: float, step_count: int) -> Heads:
    """Return each support set's novel embeddings and their entries in the norm across classes."""
    decoder = model.decoder
    novel_count = supports.novel_count
    key_mask = build_key_mask(supports.padding_mask, len(model.classes))
    with model.autocast(model.device):
        base_pass = run_base_pass(decoder, supports.embedded, key_mask)
    embeddings = adaptation.initialize_heads(decoder, novel_count, supports.seeds)["cls_emb"][:, -novel_count:]
    heads = {"cls_emb": embeddings.detach().clone().requires_grad_()}
    for name, base_entries in decoder.mask_norm.named_parameters():  # a novel class starts as a mean base class
        heads[name] = base_entries[1:].mean().repeat(len(embeddings), novel_count, 1).requires_grad_()

    optimizer = torch.optim.SGD([heads["cls_emb"]], lr, fused=True)
    optimizer.add_param_group({"params": [heads["weight"], heads["bias"]], "lr": NORM_LR_FACTOR * lr})
    scaler = torch.GradScaler(model.device.type, adaptation.LOSS_SCALE, enabled=model.dtype == torch.float16)
    targets = supports.pixel_counts / supports.pixel_counts.sum((1, 2, 3, 4), keepdim=True).clamp(min=1)
    for _ in range(step_count):
        with model.autocast(model.device):
            logits = classify(decoder, heads, base_pass, key_mask)
        log_probabilities = adjust_prediction(supports.upsample_to_cells(logits).log_softmax(2), novel_count, dim=2)
        scaler.scale(-(targets * log_probabilities).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return heads


def get_schedule(task: Task) -> tuple[float, int]:
    default_lr = LR if task.model.trained_on.get("recipe") == "fast" else LR_AFTER_SGD
    return task.lr or default_lr, task.steps or STEPS


def prepare(task: Task) -> Method:
    model = task.model
    for episode_ids in adaptation.iterate_pending_episodes(task, "tokens"):
        heads = adapt(model, adaptation.load_supports(task, episode_ids), *get_schedule(task))
        adaptation.save_heads(task, "tokens", episode_ids, heads)
    heads_by_episode = adaptation.load_heads(task, "tokens")

    @functools.lru_cache(1)
    def classify_batch(batch: QueryBatch, *episode_ids: EpisodeId) -> Tensor:
        """Return logits (B, episodes, K, h, w)."""
        with model.autocast(model.device):
            base_pass = run_base_pass(model.decoder, batch.embedded)
            heads = [adaptation.stack_heads([heads_by_episode[episode_id]]) for episode_id in episode_ids]
            logits = torch.stack([classify(model.decoder, head, base_pass) for head in heads], 1)
        return logits.unflatten(3, batch.embedded.shape[2:])

    def predict(query: QueryImage, episode_ids: list[EpisodeId]) -> list[Tensor]:
        return list(label_maps(classify_batch(query.batch, *episode_ids)[query.batch_index], query.size).split(1))

    return predict
