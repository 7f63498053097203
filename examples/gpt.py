"""The model that the examples share: the demo's, in `amonarch/demo/gpt.py`."""

from amonarch.demo.gpt import GPT, Attention, Block, Config, Embedding, FeedForward, next_token_loss

__all__ = ["GPT", "Attention", "Block", "Config", "Embedding", "FeedForward", "next_token_loss"]
