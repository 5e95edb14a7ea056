"""The checkpoint keys of a group of novel classes."""

from typing import Any

from ..matcher import Bank
from ..pixel_head import PixelHead
from .checkpoint import get_cpu_state
from .class_groups import NovelClassGroup
from .conv_head import ConvHead


def pack_head(head: PixelHead | ConvHead) -> dict[str, Any]:
    if isinstance(head, PixelHead):
        return {"kind": "pixel", "state": get_cpu_state(head)}
    return {
        "kind": "conv",
        "state": get_cpu_state(head),
        "pixel_weight": head.pixel_weight,
        "similarity": head.similarity,
    }


def unpack_head(saved: dict[str, Any]) -> PixelHead | ConvHead:
    if saved["kind"] == "pixel":
        return PixelHead.from_state(saved["state"])
    return ConvHead(saved["state"], saved["pixel_weight"], saved["similarity"])


def pack_group(group: NovelClassGroup) -> dict[str, Any]:
    bank = group.bank
    return {
        "names": group.names,
        "tile": group.tile,
        "zoom": group.zoom,
        "photos": group.image_digests,
        "signatures": None if group.descriptors is None else group.descriptors.cpu(),
        "has_background": group.has_background,
        "head": pack_head(group.head) if group.head else None,
        "bank": {
            "prototypes": bank.prototypes.cpu(),
            "discriminants": bank.discriminants.cpu(),
            "probe": bank.probe.cpu(),
            "exemplars": bank.exemplars.cpu(),
            "sizes": bank.exemplar_counts,
            "unlike": bank.base_dissimilarity.cpu(),
            "shots": bank.shots.cpu(),
        },
    }


def unpack_group(saved: dict[str, Any], classes: list[str]) -> NovelClassGroup:
    tensors = saved["bank"]
    bank = Bank(
        tensors["sizes"],
        prototypes=tensors["prototypes"],
        discriminants=tensors["discriminants"],
        probe=tensors["probe"],
        exemplars=tensors["exemplars"],
        base_dissimilarity=tensors["unlike"],
        shots=tensors["shots"],
    )
    labels = [classes.index(name) for name in saved["names"]]
    head = unpack_head(saved["head"]) if saved["head"] else None
    group = NovelClassGroup(
        saved["names"], labels, bank, saved["tile"], saved["zoom"], head, saved["signatures"], saved["has_background"]
    )
    group.image_digests = saved["photos"]
    return group
