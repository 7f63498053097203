"""The peak of torch's CPU allocator on workers."""

import ctypes
import json
import tempfile
from pathlib import Path

import torch

import amonarch


@amonarch.remote
def watch() -> None:
    # Without this flag the allocator's total misses what other threads do, such as gloo's frees.
    c10 = ctypes.CDLL(next(map(str, Path(torch.__file__).parent.glob("lib/libc10.*"))))
    ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_report_cpu_memory_usage").value = True
    torch.benchmark_profile = torch.profiler.profile(profile_memory=True)
    torch.benchmark_profile.start()


@amonarch.remote
def mark() -> None:
    with torch.profiler.record_function("mark"):
        pass


@amonarch.remote
def peak() -> int:
    """The most bytes held at once since `mark`, or else since `watch`, which it ends."""
    torch.benchmark_profile.stop()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        torch.benchmark_profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_bytes())["traceEvents"]
    start = max((e["ts"] for e in events if e["name"] == "mark"), default=0)
    return max(
        e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]" and e["ts"] >= start
    )
