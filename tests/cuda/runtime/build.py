"""Compiles the null runtime for the torch of this Python, and prints the folder that holds it."""

import fcntl
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
SITE = Path(sysconfig.get_path("purelib"))
BUILDS = Path(sys.prefix) / "null-cuda"
INCLUDES = ["torch", "nvidia/cu13", "nvidia/nccl", "nvidia/cudnn", "triton/backends/nvidia"]
# Torch was built with NDEBUG, and its classes have other fields without.
COMPILE = ["g++", "-std=c++20", "-O1", "-DNDEBUG", "-fPIC", "-Wall", "-c"]
COMPILE += [f"-isystem{SITE / folder / 'include'}" for folder in INCLUDES]

# What a function that torch imports does, unless the runtime defines it. The first match counts,
# and `None` leaves it to NVIDIA's library.
DEFAULTS = {
    r".*(Error(String|Name)|StatusString|Version|GetProperty|GetLastError)|cupti.*|cuFile.*": None,
    r"(cuda|nccl|cu[A-Z]).*": "null_cuda_missing(__func__)",
    r".*SetStream.*": "null_cuda_set_stream(second)",
    r"cufftCreate": "0",
    r".*Create.*": "null_cuda_create(first)",
    r".*(Destroy|[SG]et|_buffer|Init|Check).*": "0",
    r".*": "null_cuda_launch(__func__)",
}


def generated_source():
    libraries = sorted((SITE / "torch/lib").glob("lib*cuda*.so"))
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    lines = [
        "int null_cuda_missing(const char*), null_cuda_launch(const char*);",
        "int null_cuda_set_stream(void*), null_cuda_create(void**);",
    ]
    for name in sorted(set(re.findall(r" U ((?:cu|nccl)\w+)", symbols))):
        body = next(body for pattern, body in DEFAULTS.items() if re.fullmatch(pattern, name))
        if body:
            head = f"__attribute__((weak)) int {name}(void** first, void* second)"
            lines.append(f"{head} {{ return {body}; }}")
    return "\n".join(['extern "C" {', *lines, "}\n"])


def digest(*paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def compiled(source):
    headers = [SOURCES / "access.h"] if source.stem == "observer" else sorted(SOURCES.glob("*.h"))
    made = BUILDS / f"{source.stem}-{digest(source, *headers)}.o"
    if not made.exists():
        subprocess.run([*COMPILE, source, "-o", made], check=True)
    return made


def build(folder):
    folder.mkdir(exist_ok=True)
    (folder / "generated.cpp").write_text(generated_source())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sources = [*sorted(SOURCES.glob("*.cpp"), reverse=True), folder / "generated.cpp"]
        objects = dict(zip([s.stem for s in sources], pool.map(compiled, sources), strict=True))

    def link(name, *inputs):
        subprocess.run(["g++", "-shared", *inputs, "-o", folder / name], check=True)

    torch = [f"-L{SITE / 'torch/lib'}", "-ltorch_cpu", "-lc10_cuda", "-lc10"]
    link("observer.so", objects.pop("observer"), *torch)
    # Under this name it is also what torch finds when it opens the driver.
    link("libcuda.so.1", *objects.values(), "-Wl,-soname,libcuda.so.1")


if __name__ == "__main__":
    if not (SITE / "nvidia/cu13").exists():
        sys.exit(f"{sys.executable} has no CUDA 13 build of torch; `make test-cuda` installs one")
    BUILDS.mkdir(exist_ok=True)
    folder = BUILDS / digest(*sorted(SOURCES.glob("*.*")))
    if not (folder / "libcuda.so.1").exists():
        with open(BUILDS / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "libcuda.so.1").exists():
                build(folder)
    print(folder)
