"""The table of process-wide patches agrees with the source, a real import and the manual."""

import ast
import json
import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, run_script

from amonarch.torch_compat.patches import AT_IMPORT, Patch

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
    for path in (ROOT / "amonarch").rglob("*.py")
}
CHANGING_CALLS = re.compile(
    r"os\.(register_at_fork|environ\.(update|setdefault))|atexit\.register|_?signal\.signal"
    r"|sys\.(set(trace|profile)|(meta_)?path\.(insert|extend|append))|gc\.(freeze|disable)"
    r"|register_optimizer_step_\w+|torch\.(library\.Library|set_num_threads)|push_function_mode"
    r"|.*\.(use_tool_id|addFilter|addHandler|events\.register|register_backend)"
)


def changes_the_process(source):
    """Whether it makes one of those calls, or assigns to a part of something imported."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        and not ast.unparse(node).startswith("from amonarch")
        for alias in node.names
    }
    for node in nodes:
        if isinstance(node, ast.Call) and CHANGING_CALLS.fullmatch(ast.unparse(node.func)):
            return True
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr":
            node = node.args[0]
        elif not (isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store):
            continue
        if re.split(r"\W", ast.unparse(node))[0] in imported:
            return True
    return False


NAMING = {
    module: {Patch[name] for name in re.findall(r"\bPatch\.([A-Z_]+)", source)}
    for module, source in SOURCES.items()
    if module != Patch.__module__
}


@pytest.fixture(scope="module")
def changing():
    return {module for module, source in SOURCES.items() if changes_the_process(source)}


def test_every_module_that_changes_the_process_is_in_the_table(changing):
    listed = {module for patch in Patch for module in patch.modules}
    assert changing - listed == {"amonarch.torch_compat.operators"}  # on behalf of its callers
    assert [(m, row) for m, rows in NAMING.items() for row in rows if m not in row.modules] == []


def test_every_row_has_an_installer_in_each_of_its_modules(changing):
    idle = [
        (patch.name, module)
        for patch in Patch
        for module in patch.modules
        if module not in changing and patch not in NAMING[module]
    ]
    assert idle == []


def test_no_installer_hides_behind_a_cache():
    cached_action = re.compile(r"@functools\.cache\s+def \w+\(\) -> None")
    assert [module for module, source in SOURCES.items() if cached_action.search(source)] == []


def test_the_manual_lists_the_table():
    lines = (ROOT / "docs" / "patches.md").read_text().splitlines()
    assert [line for line in lines if line[:2] == "- "] == [f"- {patch.what}." for patch in Patch]


OBSERVER = """
    import atexit, collections, json, logging, os, signal, sys, types
    import anyio.to_thread, cloudpickle, concurrent.futures.thread, pdb, pynng, torch, torch.optim

    def is_ours(value):
        kind = type(value)
        if kind in (types.MethodType, staticmethod, classmethod):
            return is_ours(value.__func__)
        if kind is types.FunctionType:  # `functools.wraps` changes its `__module__`
            return value.__globals__.get("__name__", "").startswith("amonarch")
        return str((value if issubclass(kind, type) else kind).__module__).startswith("amonarch")

    def attributes():
        classes = {}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] not in ("amonarch", "__main__", "__mp_main__"):
                for key, value in list(getattr(module, "__dict__", {}).items()):
                    yield f"{name}.{key}", value
                    if issubclass(type(value), type):
                        classes[id(value)] = value
        for kind in classes.values():
            for key, value in vars(kind).items():
                yield f"{kind.__module__}.{kind.__name__}.{key}", value
        for name, logger in logging.root.manager.loggerDict.items():
            yield f"logger {name}", getattr(logger, "filters", [])
        yield "SIGINT", signal.getsignal(signal.SIGINT)
        yield "modes", torch.overrides._get_current_function_mode_stack()
        yield "trace", sys.gettrace()

    def changes():
        found = set(registered)
        for name, value in attributes():
            parts = [value]
            if issubclass(type(value), dict | collections.ChainMap):
                # A table may say how to treat our own classes.
                parts = [part for key, part in list(value.items()) if not is_ours(key)]
            elif type(value) is list:
                parts = value
            if any(map(is_ours, parts)):
                found.add(name)
        if set(torch.library._impls) - kernels:
            found.add("kernels")
        if any(n.startswith("amonarch") and not m.__spec__ for n, m in sys.modules.items()):
            found.add("modules")
        return sorted(found | {f"${name}" for name, _ in os.environ.items() - environment})

    def spy_on(owner, name):
        def spy(*args, **kwargs):
            for handler in filter(is_ours, (*args, *kwargs.values())):
                registered.append(f"{name} {handler.__module__}")
            return original(*args, **kwargs)

        original = getattr(owner, name)
        setattr(owner, name, spy)

    registered, kernels, environment = [], set(torch.library._impls), set(os.environ.items())
    spy_on(atexit, "register")
    spy_on(os, "register_at_fork")
    import amonarch

    imported = changes()
    with amonarch.mock_cuda():
        print(json.dumps([imported, changes()]))
"""


def test_an_import_installs_only_what_the_table_says(tmp_path):
    result = run_script(tmp_path, OBSERVER)
    assert result.returncode == 0, result.stderr
    imported, used = json.loads(result.stdout)
    expected = {
        Patch.LIBRARY_IMPL: "torch.library.Library.impl",
        Patch.IMPORTS: "sys.meta_path",
        Patch.NNG_FORK: "register_at_fork amonarch.transport.link",
        Patch.OLD_PICKLES: "modules",
        Patch.META_WRITES: "torch.utils._device.DeviceContext.__init__",
        Patch.TASK_MODES: "asyncio.base_events.BaseEventLoop.create_task",
    }
    assert list(expected) == [patch for patch in Patch if patch.when == AT_IMPORT]
    assert imported == sorted(expected.values())
    # The same observer does see the rest, once it is needed.
    assert {
        "kernels",
        "cloudpickle.cloudpickle.Pickler.dispatch_table",
        "concurrent.futures.thread.ThreadPoolExecutor.submit",
        "modes",
        "torch.nn.modules.module.Module.to",
        "torch.optim.optimizer._foreach_supported_types",
        "torch.optim.optimizer._global_optimizer_pre_hooks",
    } <= set(used)


@pytest.fixture
def patch():
    """A row that is never installed on a controller."""
    yield Patch.SPAWNING
    Patch.SPAWNING.undo()


def test_a_patch_is_installed_once_and_again_after_it_is_undone(patch):
    owner = types.SimpleNamespace(function=abs)
    install = patch.once(lambda: patch.wrap(owner, "function", lambda usual, x: usual(x) + 1))
    for _ in range(2):
        install()
        install()
        assert owner.function(-1) == 2
        patch.undo()
        assert owner.function is abs


def test_no_thread_goes_on_before_the_patch_is_whole(patch):
    together, steps = threading.Barrier(4), []

    @patch.once
    def install():
        steps.append("begun")
        sum(range(500_000))  # long enough for the other threads to get a turn
        steps.append("whole")

    def use(_):
        together.wait()
        install()
        return list(steps)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(4))) == [["begun", "whole"]] * 4
