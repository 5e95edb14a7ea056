"""The methods of `gfss.py --method`. The paper's is in gfss.py itself."""

from collections.abc import Callable

from models.segmenter.network import DECODERS

from .. import cli
from . import diam, match, tokens
from .protocol import Method, Task

METHODS: dict[str, Callable[[Task], Method]] = {
    "match": match.prepare,
    "tokens": tokens.prepare,
    "diam": diam.prepare,
}
SCHEDULES = {"tokens": tokens.get_schedule, "diam": diam.get_schedule}  # (lr, steps), for results.json


def can_adapt(method: str, dec: str) -> bool:
    """Return whether `method` works under the decoder `dec`. One that no decoder lists works under all."""
    return method in DECODERS[dec].methods or not any(method in decoder.methods for decoder in DECODERS.values())


def parse_methods(text: str) -> str:
    return ",".join(cli.parse_choices(["paper", *METHODS], text))
