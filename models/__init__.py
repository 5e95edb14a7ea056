"""`Segmenter` is imported on first access, so that importing one model file does not import all the others."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "Segmenter":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .segmenter.model import Segmenter

    return Segmenter
