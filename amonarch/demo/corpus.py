"""Text as character tokens.

A text needs at least 65 characters. It may be UTF-8, or UTF-16 or UTF-32 with a byte-order mark. A
file that is not Unicode is read as Windows-1252 or Latin-1, with a warning, unless `--encoding`
names another. Compressed files and UTF-8 with stray bytes are refused.
"""

from __future__ import annotations

import io
import logging
import math
import unicodedata
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import torch
from charset_normalizer import from_bytes

_log = logging.getLogger("amonarch")
# Given all encodings, the library takes French for Baltic and Spanish for HP Roman.
_GUESSES = ["utf_16", "utf_32", "cp1252", "latin_1"]


class Corpus:
    def __init__(self, text: str) -> None:
        self.alphabet = sorted(set(text))
        index = {character: token for token, character in enumerate(self.alphabet)}
        self.tokens = torch.tensor([index[character] for character in text], device="cpu")

    @classmethod
    def load(cls, path: Path | None = None, encoding: str | None = None) -> Corpus:
        """A text file, or else the prose that ships with Python."""
        if path is None:
            from pydoc_data.topics import topics

            return cls("\n".join(topics.values()))
        return cls(read_text(path, encoding))

    def decode(self, tokens: torch.Tensor) -> str:
        return "".join(self.alphabet[token] for token in tokens.tolist())

    def batches(self, rows: int, context: int, seed: int = 0) -> Iterator[torch.Tensor]:
        """Endless random windows of `context + 1` tokens."""
        if len(self.tokens) <= context:
            raise ValueError(
                f"the text is too short: it has {len(self.tokens)} characters; "
                f"give one with more than {context}"
            )
        windows = self.tokens.unfold(0, context + 1, 1)
        generator = torch.Generator().manual_seed(seed)
        starts = torch.empty(rows, dtype=torch.int64)
        return (windows[starts.random_(len(windows), generator=generator)] for _ in count())


def read_text(path: Path, encoding: str | None = None) -> str:
    """The same text, whichever encoding, line ends and form of accents an editor saved it with."""
    data = path.read_bytes()
    encoding = encoding or _encoding_of(path, data)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except LookupError:
        raise ValueError(f"{encoding!r} is no text encoding; try one such as cp1251") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not valid {encoding} ({error}); save it as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{path} has a NUL byte on line {line}, which text does not. If it is compressed, "
            "unpack it. If it is UTF-16 with no byte-order mark, pass --encoding utf-16-le. "
            "If it has a mark, it is not valid utf-16, and may have been cut short"
        )
    # Joined files have a byte-order mark at each seam, and DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    if not text.strip():
        raise ValueError(f"{path} is empty: it has 0 characters to learn from; give another file")
    return unicodedata.normalize("NFC", text)


def _encoding_of(path: Path, data: bytes) -> str:
    try:
        data.decode()
        return "utf-8"
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"{path} is not UTF-8 (byte {data[error.start]:#x} on line {line})"
    guess = from_bytes(data, cp_isolation=_GUESSES, threshold=math.inf).best()
    assert guess is not None  # any bytes are Latin-1
    if not guess.bom and b"\0" not in data:
        # Bytes of an older encoding seldom happen to form UTF-8's sequences.
        valid = data.decode(errors="ignore").encode()
        if sum(byte > 127 for byte in valid) > len(data) - len(valid):
            raise ValueError(f"{problem}, though most of it is; mend that line, or pass --encoding")
        warning = "%s, so it is read as %s; if that is wrong, pass --encoding"
        _log.warning(warning, problem, guess.encoding)
    return guess.encoding
