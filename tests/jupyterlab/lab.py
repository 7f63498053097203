"""JupyterLab in headless Chromium, driven as a person drives it."""

import contextlib
import json
import os
import pathlib
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time

import nbformat
from jupyter_kernels import environment
from playwright.sync_api import expect, sync_playwright

PATIENCE = 60
expect.set_options(timeout=1000 * PATIENCE)

_SETTINGS = {
    # Otherwise only the cells in view are in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
_NO_NETWORK = [
    *("--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic", "--no-first-run"),
]
_PANEL = "jupyterapp.shell.currentWidget"


@contextlib.contextmanager
def started_lab():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "put chromium on the PATH, or name it in $CHROMIUM"
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,  # a socket's path must be short
        _server(pathlib.Path(directory)) as address,
        sync_playwright() as playwright,
        contextlib.closing(
            playwright.chromium.launch(executable_path=chromium, args=_NO_NETWORK)
        ) as browser,
    ):
        yield Lab(browser, pathlib.Path(directory), *address())


@contextlib.contextmanager
def _server(home):
    for name, values in _SETTINGS.items():
        path = home / "config/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    folders = {f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data")}
    variables = {"JUPYTER_TOKEN": token, "JUPYTER_RUNTIME_DIR": str(home / "runtime"), **folders}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--log-level=ERROR"),
        *("--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    server = subprocess.Popen(command, cwd=home, env=environment(home) | variables)

    def address():
        deadline = time.monotonic() + PATIENCE
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, ValueError):
                facts = json.loads((home / f"runtime/jpserver-{server.pid}.json").read_text())
                return facts["url"], token
            time.sleep(0.1)
        raise RuntimeError("JupyterLab did not start")

    try:
        yield address
    finally:
        server.terminate()  # it ends its kernels
        try:
            server.wait(PATIENCE)
        finally:
            server.kill()


class Lab:
    def __init__(self, browser, directory, url, token):
        self.directory = directory
        self._browser, self._url, self._token = browser, url, token

    @contextlib.contextmanager
    def notebook(self, original=None):
        """An empty notebook, or a copy of the file `original`, with a kernel of its own."""
        name = f"{secrets.token_hex(4)}.ipynb"
        content = nbformat.read(original, 4) if original else nbformat.v4.new_notebook()
        content.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(content, self.directory / name)
        with contextlib.closing(self._browser.new_page()) as page:
            page.set_viewport_size({"width": 1100, "height": 1000})
            page.set_default_timeout(1000 * PATIENCE)
            page.goto(f"{self._url}doc/tree/{name}?reset&token={self._token}")
            page.wait_for_function(
                f"window.jupyterapp && {_PANEL}?.sessionContext?.session?.kernel?.status == 'idle'"
            )
            try:
                yield Notebook(page)
            finally:
                page.evaluate(f"{_PANEL}.sessionContext.shutdown()")


class Notebook:
    def __init__(self, page):
        self.page = page
        #: Those on the whole page, dead or alive.
        self.input_boxes = page.locator(".jp-Stdin-input")

    def command(self, name, **arguments):
        """One of JupyterLab's own, as from its menus. It does not wait."""
        self.page.evaluate("([n, a]) => { jupyterapp.commands.execute(n, a) }", [name, arguments])

    def cell(self, index):
        return Cell(self, index)

    def start(self, source):
        """Adds a cell at the end, and runs it."""
        index = self.page.evaluate(
            f"""source => {{
                const notebook = {_PANEL}.content, index = notebook.widgets.length;
                notebook.model.sharedModel.insertCell(index, {{cell_type: "code", source}});
                notebook.activeCellIndex = index;
                return index;
            }}""",
            textwrap.dedent(source).strip(),
        )
        self.command("notebook:run-cell")
        return self.cell(index)

    def attempt(self, source):
        return self.start(source).finish()

    def run(self, source):
        """The text that the cell shows. It must not fail."""
        cell = self.attempt(source)
        assert not cell.failed, cell.text
        return cell.text

    def interrupt(self):
        self.command("notebook:interrupt-kernel")

    def use_theme(self, theme):
        """`"Light"` or `"Dark"`."""
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        body = self.page.locator("body")
        expect(body).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def screenshot(self, name):
        """For a person to look at, in the folder `$SCREENSHOTS` if that is set."""
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=f"{folder}/{name}.png")


class Cell:
    def __init__(self, notebook, index):
        self._page = notebook.page
        self._model = f"{_PANEL}.content.widgets[{index}].model"
        self._node = self._page.locator(".jp-Notebook .jp-Cell").nth(index)
        self.outputs = self._node.locator(".jp-OutputArea")
        self.input_box = self._node.locator(".jp-Stdin-input")

    @property
    def text(self):
        return "\n".join(self._node.locator(".jp-OutputArea-output").all_inner_texts()).strip()

    @property
    def failed(self):
        outputs = self._page.evaluate(f"{self._model}.outputs.toJSON()")
        return any(output["output_type"] == "error" for output in outputs)

    def finish(self):
        self._page.wait_for_function(
            f"{self._model}.executionState == 'idle' && {self._model}.executionCount"
        )
        self._page.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
        return self

    def shows(self, pattern):
        """Waits until it does."""
        expect(self.outputs).to_contain_text(re.compile(pattern, re.S))
        return self

    def answer(self, *lines):
        """Types each into the cell's input box, once that is there."""
        for line in lines:
            box = self.input_box.element_handle()
            box.fill(line)
            box.press("Enter")
            box.wait_for_element_state("hidden")
        return self
