"""SSformer's published checkpoints, which are in MMSegmentation's layout."""

import re
from typing import Any

from .. import swin

CITYSCAPES_CLASSES = 19


def convert_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert a published SSformer checkpoint to checkpoint format 1."""
    state = saved.get("state_dict", saved)
    encoder = swin.convert_to_official_layout(state)
    width = len(encoder["norm0.bias"])
    depth = len([key for key in encoder if re.match(r"layers\.2\..*norm1\.bias", key)])
    [enc] = [name for name, size in swin.SIZES.items() if (size.width, size.depths[2]) == (width, depth)]
    decoder = {key.removeprefix("decode_head."): x for key, x in state.items() if key.startswith("decode_head.")}
    count = len(decoder["conv_seg.bias"])
    meta = saved.get("meta", {})
    names = meta.get("CLASSES", meta.get("dataset_meta", {}).get("classes"))
    return {
        "segshot_format": 1,
        "enc": enc,
        "dec": "mlp",
        "classes": [str(name).strip() for name in names or range(count)],
        "preprocessing": {"size": 1024 if count == CITYSCAPES_CLASSES else 512, "long_side": 2048},
        "trained_on": {},
        "frozen_encoder": None,
        "state": {f"encoder.{key}": x for key, x in encoder.items()}
        | {f"decoder.{key}": x for key, x in decoder.items()},
    }
