"""The run that every launcher must reproduce."""

import torch
import train_gpt

from amonarch.demo.corpus import Corpus
from amonarch.demo.gpt import GPT, Config

STEPS = 12


async def losses_on(mesh):
    torch.manual_seed(0)
    corpus = Corpus.load()
    model = GPT(Config(len(corpus.alphabet), context=16, width=32, dropout=0.05))
    return [loss async for loss in train_gpt.train(mesh, model, corpus.batches(8, 16), STEPS)]
