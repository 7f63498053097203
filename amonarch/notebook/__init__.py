"""Jupyter and IPython. Nothing here imports IPython unless it is already running.

A new mesh replaces an older one that came from the same cell or was in the same variable, and
becomes the default if that was. Another variable, or a list, tuple, set or dict, keeps it open.

`%%remote` runs on the mesh that it names, or else on that of a tensor that it reads, the default
mesh, or the only open one. What such a cell assigns hides the notebook's variable of that name in
later ones, until it is deleted there.
"""

from amonarch.launch import opening
from amonarch.notebook import cells, views
from amonarch.notebook.magic import load_ipython_extension
from amonarch.notebook.shards import Shards, show
from amonarch.notebook.statistics import Shard

__all__ = ["Shard", "Shards", "load_ipython_extension", "show"]

views.attach()
opening.observers.append(cells.opened)
opening.preparations.append(cells.follow)
