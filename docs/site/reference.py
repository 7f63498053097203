"""The reference, from the package's docstrings. Run it to write `docs/reference.md`.

That page is for readers of the repository. On the site, Sphinx's autodoc renders the same names.
"""

import contextlib
import inspect
import io
import os
import re
from pathlib import Path
from unittest import mock

import torch

import amonarch
from amonarch import cli, testing

PAGE = Path(__file__).parents[1] / "reference.md"
PUBLIC = {name: home for home in (amonarch, testing) for name in home.__all__}

#: Each section's guide, and its names in the order in which a reader needs them.
SECTIONS = {
    "Starting a mesh": ("clusters", "local_mesh listen_mesh ray_mesh slurm_mesh"),
    "Meshes": (
        "tutorial",
        "DeviceMesh MeshStatus RankStatus Watch get_active_mesh set_default_mesh no_mesh",
    ),
    "Global tensors": ("global-tensors", "shard fetch local assemble Traffic Communication"),
    "Models": ("sharding-a-model", "parallelize from_pretrained save_pretrained copy_weights"),
    "Checkpoints": ("checkpoints", "save load"),
    "Recording": ("recording", "compile Compiled coalescing"),
    "Futures and values": ("blocking", "Future ready fetch_shard fetch_all inspect"),
    "Code for each rank": (
        "parallelism",
        "Tensor distribute reduce reduce_ to_mesh slice_mesh MeshSlice Stream get_active_stream "
        "Borrow",
    ),
    "Remote functions and pipes": (
        "remote-functions",
        "remote Remote OpaqueRef ProcessGroup create_pipe remote_generator Pipe",
    ),
    "Debugging": ("debugging", "Debugger DebugSession"),
    "Notebooks": ("notebooks", "show Shards Shard load_ipython_extension"),
    "Simulator": (
        "simulator",
        "Simulator Report RankReport StreamReport MemoryHolder Workload Hardware OpWork mock_cuda",
    ),
    "Errors": (
        "errors",
        "AmonarchError UsageError LocalTensor WrongMesh WrongStream Dropped Borrowed "
        "MutatingBorrow RequiresGrad NoValues RemoteException RanksDisagree WorkerLost "
        "WouldDeadlock Deadlock MeshClosed CheckpointError",
    ),
    "Testing": ("installing", "mesh_fixture"),
}
#: The classes that users call. They get the others from functions.
CONSTRUCTED = {"Hardware", "OpaqueRef", "Simulator", "Stream"}

OPENING = """\
# Reference

These names are the public API, and submodules are internal. Import them from `amonarch`, except
`mesh_fixture`, which is in `amonarch.testing`. `amonarch.__version__` is the version.

A `tree` is a tensor, or any nesting of lists, dicts and other objects that hold tensors. `dims` is
the name of a mesh dimension or several, and `()` means all. In place of `**dims`, you may pass one
positional dict.

"""
GENERATED = "`make docs` generates this page from the docstrings, which `help()` also shows.\n\n"
COMMAND_LINE = """\
## Command line

`python -m amonarch` is the same as `amonarch`. Each command explains its flags with `--help`.
"""


def value_of(name):
    return getattr(PUBLIC[name], name)


def bases_of(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("amonarch")]


def members_of(kind):
    """The public methods and properties that amonarch's own classes give it."""
    inherited = dir(torch.Tensor) if issubclass(kind, torch.Tensor) else ()
    members = {}
    for base in reversed(bases_of(kind)):
        for name, member in vars(base).items():
            if inspect.isfunction(member) or isinstance(
                member, property | classmethod | staticmethod
            ):
                members[name] = getattr(kind, name)
    return {n: member for n, member in members.items() if n[0] != "_" and n not in inherited}


def fields_of(kind):
    names = (name for base in bases_of(kind) for name in inspect.get_annotations(base))
    return [name for name in names if name[0] != "_" and name not in members_of(kind)]


def parameters_of(function):
    if not callable(function):
        return ""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def markdown_of(value):
    """Its docstring, with sections such as `Args:` as lists and with a line for each paragraph."""
    blocks = []
    for block in (inspect.getdoc(value) or "").split("\n\n"):
        if section := re.match(r"(Args|Attributes|Raises):\n(?= )", block):
            items = re.sub(r"(?m)^ {4}(\S.*?):", r"- `\1`:", block[section.end() :])
            block = "Raises:\n\n" * (section[1] == "Raises") + items
        if not block.startswith("    "):
            block = re.sub(r"(?<!\n)\n(?!- |\n) *", " ", re.sub(r"::$", ":", block))
        blocks.append(block)
    return "\n\n".join(blocks)


def help_of(*command, width=1000):
    output = io.StringIO()
    with (
        mock.patch.dict(os.environ, COLUMNS=str(width), NO_COLOR="1"),
        contextlib.redirect_stdout(output),
        contextlib.suppress(SystemExit),
    ):
        cli.main([*command, "--help"])
    return output.getvalue()


def commands():
    """Each one's name and job."""
    return re.findall(r"^ {4}(\w+)\s+(.*)", help_of(), re.MULTILINE)


def sections(entry, listed=()):
    """`listed` has the guides that describe their names in full, so that these need no entries."""
    for title, (guide, names) in SECTIONS.items():
        heading = PAGE.with_name(f"{guide}.md").read_text().partition("\n")[0].removeprefix("# ")
        yield f"## {title}\n\nSee [{heading}]({guide}.md).\n\n"
        if guide in listed:
            yield ", ".join(f"`{name}`" for name in names.split()) + "\n\n"
        else:
            yield from (f"### `{name}`\n\n{entry(name)}" for name in names.split())


def markdown_entry(name):
    value = value_of(name)
    parts = []
    if inspect.isfunction(value) or name in CONSTRUCTED:
        parts.append(f"`{name}{parameters_of(value)}`")
    parts.append(text := markdown_of(value))
    if isinstance(value, type):
        if fields := [f"`{field}`" for field in fields_of(value) if f"`{field}`" not in text]:
            parts.append(f"Fields: {', '.join(fields)}.")
        members = (
            f"- **`{member_name}{parameters_of(member)}`** {markdown_of(member)}".rstrip()
            for member_name, member in members_of(value).items()
        )
        parts.append("\n".join(re.sub(r"\n(?=.)", "\n  ", member) for member in members))
    return "".join(f"{part}\n\n" for part in parts if part)


def autodoc_entry(name):
    value, path = value_of(name), f"{PUBLIC[name].__name__}.{name}"
    if inspect.isfunction(value):
        directive = f".. autofunction:: {path}{parameters_of(value)}"
    elif isinstance(value, type):
        directive = f".. autoclass:: {path}{'' if name in CONSTRUCTED else '()'}"
        for member_name, member in members_of(value).items():
            kind = "automethod" if callable(member) else "autoproperty"
            directive += f"\n\n   .. {kind}:: {member_name}"
    else:
        directive = f".. py:data:: {path}\n\n   {markdown_of(value)}"
    return f"```{{eval-rst}}\n{directive}\n```\n\n"


def for_the_repository():
    usages = (
        f"- **`{re.match(r'usage: (.*)', help_of(name))[1].replace(' [-h]', '')}`**: {job}.\n"
        for name, job in commands()
    )
    entries = sections(markdown_entry, listed=["errors"])
    return "".join([OPENING, GENERATED, *entries, COMMAND_LINE, "\n", *usages])


def for_the_site():
    helps = (
        f"\n### amonarch {name}\n\n```text\n{help_of(name, width=100)}```\n"
        for name, _ in commands()
    )
    return "".join([OPENING, *sections(autodoc_entry), COMMAND_LINE, *helps])


if __name__ == "__main__":
    PAGE.write_text(for_the_repository())
