"""Under debugpy, spoken to in the Debug Adapter Protocol as VS Code speaks to it."""

import contextlib
import itertools
import json
import queue
import re
import socket
import subprocess
import sys
import textwrap
import threading
import time

import psutil
import pytest
from support import ROOT

PROGRAM = """
    import torch, amonarch

    @amonarch.remote(propagate=torch.clone)
    def scale(x):
        factor = 2
        if x == 1:
            breakpoint()
        return x * factor

    with amonarch.local_mesh(dp=2, device="cpu", lost_after=4) as mesh:
        y = scale(mesh.rank()).reduce("dp")
        print("total", y.item())
        breakpoint()
        print("again", (y + 1).item())
"""
PATIENCE = 120


class Editor:
    """One session for the program, and one for each process that that starts."""

    def __init__(self):
        self.output = ""
        self._events = queue.SimpleQueue()
        self._numbers = itertools.count(1)
        self._responses = {}

    def start(self, reading, writing, configuration):
        threading.Thread(target=self._listen, args=(reading, writing), daemon=True).start()
        self.ask(writing, "initialize", adapterID="debugpy", pathFormat="path", linesStartAt1=True)
        self._send(writing, configuration["request"], configuration)

    def ask(self, session, command, **arguments):
        response = self._send(session, command, arguments).get(timeout=PATIENCE)
        assert response["success"], response
        return response.get("body")

    def until(self, wanted):
        while True:
            session, event, body = self._events.get(timeout=PATIENCE)
            if event == "output" and body.get("category") != "telemetry":
                self.output += body["output"]
            elif event == "initialized":
                self._send(session, "configurationDone", {})
            elif event == "debugpyAttach":
                child = socket.create_connection((body["connect"]["host"], body["connect"]["port"]))
                self.start(child.makefile("rb"), child.makefile("wb"), body)
            elif event in (wanted, "exited"):
                assert event == wanted, self.output
                return session, body

    def stopped(self):
        """The innermost frame, a function that evaluates there, and one that goes on."""
        session, stop = self.until("stopped")
        frame = self.ask(session, "stackTrace", threadId=stop["threadId"])["stackFrames"][0]

        def evaluate(text):
            arguments = {"expression": text, "frameId": frame["id"], "context": "repl"}
            return self.ask(session, "evaluate", **arguments)["result"]

        return frame, evaluate, lambda: self.ask(session, "continue", threadId=stop["threadId"])

    def _send(self, session, command, arguments):
        number = next(self._numbers)
        self._responses[number] = queue.SimpleQueue()
        request = {"seq": number, "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(request).encode()
        session.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        session.flush()
        return self._responses[number]

    def _listen(self, reading, session):
        with contextlib.suppress(OSError, ValueError):
            while header := reading.readline():
                reading.readline()
                message = json.loads(reading.read(int(header.split()[1])))
                if message["type"] == "response":
                    self._responses[message["request_seq"]].put(message)
                elif message["type"] == "event":
                    self._events.put((session, message["event"], message.get("body")))


@pytest.mark.slow
@pytest.mark.timeout(4 * PATIENCE)
def test_breakpoints_stop_in_the_editor_with_the_manuals_set_up(tmp_path):
    manual = (ROOT / "docs/debugging.md").read_text()
    (configuration,) = json.loads(re.search(r"```json\n(.*?)```", manual, re.S)[1])[
        "configurations"
    ]
    program = tmp_path / "program.py"
    program.write_text(textwrap.dedent(PROGRAM))
    configuration |= {"program": str(program), "console": "internalConsole"}
    configuration["env"] = configuration.get("env", {}) | {"PYTHONPATH": str(ROOT)}
    command, pipe = [sys.executable, "-m", "debugpy.adapter"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as adapter:
        try:
            editor = Editor()
            editor.start(adapter.stdout, adapter.stdin, configuration)

            frame, evaluate, go_on = editor.stopped()
            assert (frame["name"], frame["source"]["path"]) == ("scale", str(program))
            assert evaluate("int(x)") == "1"
            evaluate("factor = 7")
            time.sleep(5)  # longer than `lost_after`, while the editor holds all of its threads
            go_on()

            frame, evaluate, go_on = editor.stopped()
            assert frame["name"] == "<module>"
            time.sleep(5)
            evaluate("amonarch.show(y)")
            go_on()
            assert editor.until("exited")[1]["exitCode"] == 0, editor.output
            assert re.search(r"total 7.*dp=1: tensor\(7\).*again 8", editor.output, re.S)
        finally:
            # Left alone, the adapter outlives the program until each session has disconnected.
            for process in [*psutil.Process(adapter.pid).children(recursive=True), adapter]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
