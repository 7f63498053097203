"""Jupyter and IPython. Nothing here imports IPython unless it is already running."""

from amonarch.launch import opening
from amonarch.notebook import cells, views
from amonarch.notebook.magic import load_ipython_extension
from amonarch.notebook.shards import Shards, show
from amonarch.notebook.statistics import Shard

__all__ = ["Shard", "Shards", "load_ipython_extension", "show"]

views.attach()
opening.observers.append(cells.opened)
opening.preparations.append(cells.follow)
