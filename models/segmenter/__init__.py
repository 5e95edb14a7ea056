from .model import Segmenter

__all__ = ["Segmenter"]
