"""Only `torch_compat` knows torch's private names. An aten op's name is public, like its schema."""

import ast

import torch
from support import ROOT

PACKAGE = ROOT / "amonarch"
INSTANCES = (torch.empty(0), torch.nn.Module(), torch.ops.aten.add.Tensor, torch.Generator())
ATTRIBUTES = {name for instance in INSTANCES for name in dir(instance)}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def torchs_private_names_in(source):
    nodes, roots, paths = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
            if path.partition(".")[0] == "torch":
                roots.add(alias.asname or alias.name.partition(".")[0])
                paths.append(path)
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            path = ast.unparse(node)
            root = path.partition(".")[0]
            if root in roots or (node.attr in ATTRIBUTES and root != "self"):
                paths.append(path)
    return [path for path in paths if "aten." not in path and any(map(is_private, path.split(".")))]


def test_each_kind_of_use_is_seen():
    source = "import torch._ops; from torch import nn, _C; nn.init._fill; x._version; x._ours"
    assert torchs_private_names_in(source) == [
        "torch._ops",
        "torch._C",
        "nn.init._fill",
        "x._version",
    ]


def test_no_other_package_uses_a_private_name_of_torch():
    uses = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "torch_compat"
        for name in torchs_private_names_in(path.read_text())
    ]
    assert uses == []
