"""The rules that keep the package's folders a true picture of its architecture.

`lint-imports` checks the order of the layers. The rest is checked here.

A package's tests are in the folder of `tests/` that has its name, and their helpers are in
`tests/helpers/`.
"""

import ast
import collections

import grimp
import networkx
from support import ROOT

PACKAGE = ROOT / "amonarch"
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
#: A named tuple's methods are public, whatever they look like.
NAMED_TUPLE_METHODS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


def package_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE_METHODS


def test_no_import_cycle_has_more_than_three_modules():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    imports = grimp.build_graph("amonarch", cache_dir=None)
    graph = networkx.DiGraph(
        {module: imports.find_modules_directly_imported_by(module) for module in imports.modules}
    )
    assert graph.has_edge("amonarch", "amonarch.errors")
    cycles = networkx.strongly_connected_components(graph)
    assert [sorted(cycle) for cycle in cycles if len(cycle) > 3] == []


def test_no_folder_has_more_than_twenty_files():
    sources = [*TREES, *(ROOT / "tests").rglob("*.py")]
    counts = collections.Counter(path.parent for path in sources)
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(PACKAGE)))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def private_names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif is_on_self(node) and isinstance(node.ctx, ast.Store):
            yield node.attr


def is_on_self(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()")


def private_names_used_in(tree):
    """Also those that a subclass inherits, and those that `getattr` is given."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr, node.lineno
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "attrgetter")):
            yield from ((arg.value, node.lineno) for arg in node.args if type(arg) is ast.Constant)
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.name, node.lineno) for alias in node.names)


def test_no_package_uses_a_private_name_of_another():
    owners = collections.defaultdict(set)
    for path, tree in TREES.items():
        for name in filter(is_private, private_names_defined_in(tree)):
            owners[name].add(package_of(path))
    trespasses = [
        f"{path.relative_to(PACKAGE)}:{line}: {name}"
        for path, tree in TREES.items()
        for name, line in private_names_used_in(tree)
        if name in owners and package_of(path) not in {*owners[name], "torch_compat"}
    ]
    assert trespasses == []
