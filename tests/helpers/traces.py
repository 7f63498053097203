"""Reads the files that `mesh.trace` writes."""

import json


def tracks(path):
    """Each track's slices, by the names of its process and thread."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["name"], e["pid"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    found = {}
    for event in (event for event in events if event["ph"] == "X"):
        assert event["dur"] >= 0
        pid, tid = event["pid"], event["tid"]
        track = names["process_name", pid, 0], names["thread_name", pid, tid]
        found.setdefault(track, []).append(event)
    return found


def lines(slices, name):
    return [each["args"]["line"] for each in slices if name in each["name"]]
