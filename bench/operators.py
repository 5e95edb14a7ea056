"""Counting the operators that PyTorch dispatches.

As a script, `python operators.py CHECKOUT VOC BATCH` prints those of one step of each of that checkout's adaptations of
a Mask Transformer, over all of gfss.py's support sets. It writes to the working directory.
"""

import contextlib
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

METHODS = ("paper", "tokens")


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not function.is_view and function is not torch.ops.aten._unsafe_view.default
        return function(*args, **(kwargs or {}))


def count_operators(function: Callable[[], object]) -> int:
    """Count the operators that `function` dispatches, except views, which start no kernel."""
    counter = OperatorCounter()
    with counter:
        function()
    return counter.count


def count_step_operators(voc: str, batch_size: str) -> dict[str, int]:
    """A step's count is the difference between runs of three steps and of two. It does not depend on the width."""
    import gfss
    import train_base
    from models import vit

    vit.SIZES["dinov2"] = vit.SIZES["dinov2"]._replace(width=vit.HEAD_SIZE, depth=1)
    save_file(vit.ViT(vit.SIZES["dinov2"]).state_dict(), "narrow.safetensors")
    flags = ["--device=cpu", "--precision=fp32"]
    train_base.main([f"--root={voc}", "--dec=mask", "--weights=narrow.safetensors", "--steps=1", *flags])
    flags += ["--shots=1", "--runs=1", "--queries=1", f"--batch={batch_size}"]  # a set for each image
    counts = {}
    for method in METHODS:
        runs = (partial(gfss.main, [*flags, f"--method={method}", f"--steps={steps}"]) for steps in (2, 3))
        two_steps, three_steps = map(count_operators, runs)
        counts[method] = three_steps - two_steps
    return counts


if __name__ == "__main__":
    sys.path[0] = sys.argv[1]
    with contextlib.redirect_stdout(sys.stderr):
        step_counts = count_step_operators(*sys.argv[2:])
    print(json.dumps(step_counts))
