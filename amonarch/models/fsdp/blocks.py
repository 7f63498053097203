"""Which modules of a model are gathered together. Only its structure and sizes decide."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
#: These are never called, so their parameters count as their parent's.
_PARAMETER_LISTS = (nn.ParameterList, nn.ParameterDict)
#: A block joins the next if that is this many times as large. It is too quick to hide a gather.
_DWARFED = 16


@dataclass
class ModuleGroup:
    """The own parameters of `members` are one block, which is needed while one of `roots` runs."""

    roots: list[nn.Module]
    members: list[nn.Module]

    def parameters(self) -> list[nn.Parameter]:
        return [p for module in self.members for p in module.parameters(recurse=False)]

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


def find_blocks(model: nn.Module) -> list[ModuleGroup]:
    """In the order in which the model defines them, which as a rule is that in which they run."""
    blocks: list[ModuleGroup] = []
    for block in _blocks_in(model, _size(model), set(), in_list=False):
        if blocks and blocks[-1].size * _DWARFED < block.size and not _encloses(blocks[-1], block):
            small = blocks.pop()
            block = ModuleGroup(small.roots + block.roots, small.members + block.members)
        if block.size:
            blocks.append(block)
    return blocks


def _blocks_in(
    module: nn.Module, total: int, seen: set[int], in_list: bool
) -> Iterator[ModuleGroup]:
    """An item of a list is a block, unless it is a large stage with layers of its own."""
    size, is_list = _size(module), isinstance(module, _LISTS)
    has_layers = any(isinstance(m, _LISTS) and _layers_in(m) > 1 for m in module.modules())
    never_runs = type(module).forward is nn.Module.forward
    opens = never_runs or 2 * size > total or (has_layers and (not in_list or 4 * size > total))
    if opens:
        members = [module, *(m for m in module.children() if isinstance(m, _PARAMETER_LISTS))]
    else:
        members = [*module.modules()]
    members = [member for member in members if id(member) not in seen]
    seen.update(map(id, members))
    yield ModuleGroup([module], members)
    for child in module.children() if opens else ():
        if id(child) not in seen:
            yield from _blocks_in(child, total, seen, in_list=is_list)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _layers_in(module: nn.Module) -> int:
    return sum(next(child.parameters(), None) is not None for child in module.children())


def _encloses(outer: ModuleGroup, inner: ModuleGroup) -> bool:
    """Joined, they would stay gathered for as long as the outer one runs."""
    return any(module is inner.roots[0] for root in outer.roots for module in root.modules())
