"""Text as character tokens."""

from __future__ import annotations

import codecs
import io
import logging
import unicodedata
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import torch

_log = logging.getLogger("amonarch")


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
            "unpack it. If it is UTF-16 with no byte-order mark, pass --encoding utf-16-le"
        )
    # Joined files have a byte-order mark at each seam, and DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    if not text.strip():
        raise ValueError(f"{path} is empty: it has 0 characters to learn from; give another file")
    return unicodedata.normalize("NFC", text)


def _encoding_of(path: Path, data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in data:
        return "latin-1"  # which cannot fail, so that the NULs are what is reported
    try:
        data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"{path} is not UTF-8 (byte {data[error.start]:#x} on line {line})"
    else:
        return "utf-8"
    # Bytes of an older encoding seldom happen to form UTF-8's sequences.
    valid = data.decode(errors="ignore")
    valid_bytes = len(valid.encode())
    if valid_bytes - len(valid.encode("ascii", "ignore")) > len(data) - valid_bytes:
        raise ValueError(f"{problem}, though most of it is; mend that line, or pass --encoding")
    # Latin-1 has control codes where Windows-1252 has quotes and dashes, or these five gaps.
    encoding = "latin-1" if any(gap in data for gap in b"\x81\x8d\x8f\x90\x9d") else "cp1252"
    _log.warning("%s, so it is read as %s; if that is wrong, pass --encoding", problem, encoding)
    return encoding
