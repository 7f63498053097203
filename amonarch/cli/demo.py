"""`amonarch demo`: trains a small GPT."""

from __future__ import annotations

import argparse
import asyncio
import functools
import io
import sys
from pathlib import Path


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "train a small GPT on real text, data-parallel on worker processes"
    parser = commands.add_parser("demo", help=summary, description=f"T{summary[1:]}.")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own manual")
    parser.add_argument("--encoding", help="the file's, unless it is Unicode or Windows-1252")
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--workers", type=int, default=2, help="default: %(default)s")
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    # Here, so that `amonarch worker` does not load what only the demo needs.
    from amonarch.demo import training
    from amonarch.demo.corpus import Corpus
    from amonarch.demo.gpt import Config

    if min(options.steps, options.workers) < 1:
        parser.error("--steps and --workers must be at least 1")
    if options.encoding and not options.text:
        parser.error("--encoding is that of a file; name one with --text")
    try:
        corpus = Corpus.load(options.text, options.encoding)
        config = Config(vocabulary=len(corpus.alphabet), dropout=0.05)
        batches = corpus.batches(training.ROWS_PER_WORKER * options.workers, config.context)
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}; give --text a text file")
    except ValueError as error:
        parser.error(str(error))
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack the sample's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        asyncio.run(training.main(corpus, config, batches, options.steps, options.workers))
    except KeyboardInterrupt:
        print("amonarch demo: interrupted", file=sys.stderr)
        return 130
    return 0
