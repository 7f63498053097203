"""A real ipykernel, driven as a notebook drives it."""

import ast
import contextlib
import os
import tempfile
import textwrap
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from support import ROOT


@dataclass
class Cell:
    """What the kernel sent in answer to one cell."""

    stdout: str = ""
    stderr: str = ""
    error: str = ""
    views: list = field(default_factory=list)


def environment(directory):
    """Keeps the user's own IPython profile and history out of it."""
    return os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(directory)}


@contextlib.contextmanager
def started_manager():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # a socket's path must be short
        manager = KernelManager(
            transport="ipc", ip=f"{directory}/k", connection_file=f"{directory}/kernel.json"
        )
        manager.start_kernel(env=environment(directory), cwd=directory)
        try:
            yield manager
        finally:
            manager.shutdown_kernel(now=True)


class Kernel:
    def __init__(self, manager):
        self.manager = manager
        self.client = manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def start(self, source, cell_id=None):
        content = {"code": textwrap.dedent(source), "silent": False, "stop_on_error": False}
        message = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def finish(self, request):
        cell = Cell()
        while True:
            message = self.client.get_iopub_msg(timeout=60)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "stream":
                setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
            elif kind == "error":
                cell.error = f"{content['ename']}: {content['evalue']}"
            elif kind in ("display_data", "execute_result"):
                cell.views.append(content["data"])
            elif kind == "status" and content["execution_state"] == "idle":
                return cell

    def attempt(self, source, cell_id=None):
        return self.finish(self.start(source, cell_id))

    def run(self, source, cell_id=None):
        cell = self.attempt(source, cell_id)
        assert not cell.error
        return cell

    def value(self, source):
        return ast.literal_eval(self.run(source).views[-1]["text/plain"])
