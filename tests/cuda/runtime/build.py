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

LIBRARIES = ["cublas", "cudnn", "cufft", "cusolver", "cusparse"]
SIZE = re.compile(r"(?i)(size_t|int) *\* *\w*(size|work|bytes)\w*")

# What a function that torch imports returns, unless the runtime defines it. The first match counts,
# and `None` leaves it to NVIDIA's library.
DEFAULTS = {
    r".*(Error(String|Name)|StatusString|Version|GetProperty|GetLastError)|cupti.*|cuFile.*": None,
    r"(cuda|nccl|cu[A-Z]).*": "null_cuda_missing(__func__)",
    r".*SetStream.*": "null_cuda_set_stream(p1)",
    r"cufftCreate": "0",
    r"cudnnBackendCreateDescriptor": "null_cuda_create(p1)",
    r".*Create.*": "null_cuda_create(p0)",
    r".*(Destroy|[SG]et|_buffer|Init|Check|Finalize|MakePlan).*": "0",
    r".*": "null_cuda_launch(__func__)",
}


def parameters_in_headers():
    """For each of NVIDIA's functions, the parameters that are passed as integers or pointers."""
    headers = [path for name in LIBRARIES for path in SITE.glob(f"nvidia/*/include/{name}*.h")]
    text = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", "".join(path.read_text() for path in headers))
    return {
        name: [one for one in listed.split(",") if not re.search(r"(float|double) +\w", one)]
        for name, listed in re.findall(r"\b(cu\w+) *\(([^()]*)\)\s*;", text)
    }


def definition(name, result, parameters):
    """Where the function has a size of workspace to tell, it says that it needs none."""
    lines = [
        f"if (p{at}) *({size[1]}*)p{at} = 0;"
        for at, parameter in enumerate(parameters)
        if (size := SIZE.fullmatch(parameter.strip())) and re.search("Size|MakePlan", name)
    ]
    listed = ", ".join(f"void** p{at}" for at in range(max(2, len(parameters))))
    return f"__attribute__((weak)) int {name}({listed}) {{ {' '.join(lines)} return {result}; }}"


def generated_source():
    libraries = sorted((SITE / "torch/lib").glob("lib*cuda*.so"))
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    parameters = parameters_in_headers()
    lines = [
        "int null_cuda_missing(const char*), null_cuda_launch(const char*);",
        "int null_cuda_set_stream(void*), null_cuda_create(void**);",
    ]
    for name in sorted(set(re.findall(r" U ((?:cu|nccl)\w+)", symbols))):
        result = next(result for pattern, result in DEFAULTS.items() if re.fullmatch(pattern, name))
        if result:
            lines.append(definition(name, result, parameters.get(name, [])))
    return "\n".join(["#include <cstddef>", 'extern "C" {', *lines, "}\n"])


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
    # Torch opens these two by their names, and so gets the ones that are loaded already.
    link("libnvrtc.so.13", objects.pop("nvrtc"), "-Wl,-soname,libnvrtc.so.13,--default-symver")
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
