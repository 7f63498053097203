"""The text that the examples share: the demo's, in `amonarch/demo/corpus.py`."""

from amonarch.demo.corpus import Corpus, read_text

__all__ = ["Corpus", "read_text"]
