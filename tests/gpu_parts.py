"""Everything to run on a machine with one GPU, in parts of under ten minutes.

A part that has passed is skipped, until the code, torch or the device changes. So after an
interruption, run the same command again.
"""

import argparse
import fnmatch
import hashlib
import sys
import time
from pathlib import Path

import psutil
import torch

TESTS = Path(__file__).parent
SECONDS = 570
CONFORMANCE_SHARDS = 8
#: The folders that are a part each. The others make one part together.
SUITE = [
    *("api", "checkpoint", "controller", "debugger", "dispatch", "functions", "handles"),
    *("models", "movement", "recording", "sharding", "worker"),
]


def parts():
    """The arguments of Python for each part."""
    pytest = ["-m", "pytest", "-p", "gpu_suite", "-q", "-rfE"]
    marked, long = [*pytest, "--ignore", TESTS / "cuda", "-k"], ("inductor", "simulated")
    yield "gpu-tests", [*marked, f"not ({' or '.join(long)})"]
    for word in long:  # each takes minutes
        yield f"gpu-{word}", [*marked, word]
    yield "steps", [TESTS / "benchmarks/gpu_steps.py"]
    for shard in range(CONFORMANCE_SHARDS):
        options = ["--device", "cuda", "--samples", "2", "--shard", f"{shard}/{CONFORMANCE_SHARDS}"]
        yield f"conformance-{shard}", [TESTS / "conformance.py", *options]
    for folder in SUITE:
        yield f"suite-{folder}", [*pytest, "--cuda", TESTS / folder]
    others = [f"--ignore={TESTS / folder}" for folder in (*SUITE, "cuda")]
    yield "suite-rest", [*pytest, "--cuda", *others]


def fingerprint(device):
    files = sorted([*TESTS.parent.glob("amonarch/**/*.py"), *TESTS.glob("**/*.py")])
    code = b"".join(path.read_bytes() for path in files)
    return hashlib.sha256(code + f"{torch.__version__} {device}".encode()).hexdigest()


def run(arguments, log):
    """Gives the exit status, or `None` if the part ran out of time."""
    with open(log, "w") as output:
        process = psutil.Popen(
            [sys.executable, "-u", *arguments], stdout=output, stderr=output, cwd=TESTS.parent
        )
    try:
        return process.wait(SECONDS)
    except psutil.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            process.kill()  # its supervisors then end their workers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'suite-*'")
    parser.add_argument("--next", action="store_true", help="run one part that has not been tried")
    parser.add_argument("--list", action="store_true", help="only show the state of each part")
    parser.add_argument("--results", type=Path, default=TESTS.parent / "build/test-gpu")
    options = parser.parse_args()
    chosen = {
        name: arguments
        for name, arguments in parts()
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns)
    }
    if not chosen:
        parser.error(f"no part has such a name; they are {', '.join(dict(parts()))}")
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU; `make test-gpu RIG=1` runs these parts on the null runtime")
    results = options.results.resolve() / fingerprint(torch.cuda.get_device_name())[:12]
    results.mkdir(parents=True, exist_ok=True)

    def state_of(name):
        verdict = results / f"{name}.verdict"
        return verdict.read_text() if verdict.exists() else "not tried"

    due = [name for name in chosen if not state_of(name).startswith("passed")]
    if options.next:
        due = [name for name in due if state_of(name) == "not tried"][:1]
    for name in [] if options.list else due:
        print(f"running {name}", flush=True)
        started = time.monotonic()
        status = run(chosen[name], results / f"{name}.log")
        word = "passed" if status == 0 else "failed" if status else "timed out"
        (results / f"{name}.verdict").write_text(f"{word} in {time.monotonic() - started:.0f} s")
    for name in chosen:
        print(f"{name:24}{state_of(name)}")
    print(f"The logs are in {results}")
    return int(not all(state_of(name).startswith("passed") for name in chosen))


if __name__ == "__main__":
    sys.exit(main())
