"""Text as character tokens."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import torch


class Corpus:
    def __init__(self, text: str) -> None:
        self.alphabet = sorted(set(text))
        index = {character: token for token, character in enumerate(self.alphabet)}
        self.tokens = torch.tensor([index[character] for character in text], device="cpu")

    @classmethod
    def load(cls, path: Path | None = None) -> Corpus:
        """A text file, or else the prose that ships with Python."""
        if path is None:
            from pydoc_data.topics import topics

            return cls("\n".join(topics.values()))
        return cls(read_text(path))

    def decode(self, tokens: torch.Tensor) -> str:
        return "".join(self.alphabet[token] for token in tokens.tolist())

    def batches(self, rows: int, context: int, seed: int = 0) -> Iterator[torch.Tensor]:
        """Endless random windows of `context + 1` tokens."""
        if len(self.tokens) <= context:
            raise ValueError(
                f"the text has {len(self.tokens)} characters; give one with more than {context}"
            )
        windows = self.tokens.unfold(0, context + 1, 1)
        generator = torch.Generator().manual_seed(seed)
        starts = torch.empty(rows, dtype=torch.int64)
        return (windows[starts.random_(len(windows), generator=generator)] for _ in count())


def read_text(path: Path) -> str:
    """Decodes what editors save: UTF-8, UTF-16 or Windows-1252, with any line ends."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    else:
        encodings = [] if b"\0" in data else ["utf-8-sig", "cp1252", "latin-1"]
    for encoding in encodings:
        try:
            return io.TextIOWrapper(io.BytesIO(data), encoding).read()
        except UnicodeDecodeError:
            continue
    raise ValueError(f"{path} is not text in a known encoding; save it as UTF-8")
