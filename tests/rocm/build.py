"""Build libraries with the names and the versioned symbols that the wheel asks for."""

import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.toolchain import CHECKOUT, cached_build

WHEEL = CHECKOUT / ".toolchains/cupy-rocm"
HEADERS = CHECKOUT / ".toolchains/triton/amd/include"
RUNTIME = "libamdhip64.so.7"

# By the start of a symbol's name. The first that matches wins.
_LIBRARIES = {
    "hiprtc": "libhiprtc.so.7",
    "hipblas": "libhipblas.so.3",
    "rocblas": "libhipblas.so.3",
    "roctracer": "libroctracer64.so.4",
    "roctx": "libroctx64.so.4",
    "rocfft": "librocfft.so.0",
    "hip": RUNTIME,
    "__hip": RUNTIME,
}
_MODULES = (
    "cupy_backends/cuda/api/*.so",
    "cupy_backends/cuda/libs/cublas*.so",
    "cupy_backends/cuda/libs/nvtx*.so",
    "cupy/cuda/cub.*.so",
    "cupy/cuda/t*.so",
    "cupy/random/*.so",
)
# CuPy looks these up by name, so its modules do not list them.
_HIPRTC = (
    "Version",
    "CreateProgram",
    "CompileProgram",
    "DestroyProgram",
    "GetCodeSize",
    "GetCode",
    "GetProgramLogSize",
    "GetProgramLog",
    "GetErrorString",
)
_ARGUMENTS = 19


def libraries() -> list[Path]:
    """The runtime comes first, since the others call into it."""
    modules = [path for pattern in _MODULES for path in WHEEL.glob(pattern)]
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *modules], text=True)
    symbols = dict(re.findall(r" U (\w+)@?(\S*)", listing))
    symbols |= {f"hiprtc{name}": "" for name in _HIPRTC}
    wanted = {library: {} for library in (RUNTIME, *_LIBRARIES.values())}
    for name, version in symbols.items():
        if start := next(filter(name.startswith, _LIBRARIES), None):
            wanted[_LIBRARIES[start]][name] = version
    return [_library(name, own) for name, own in wanted.items()]


def _library(soname: str, symbols: dict[str, str]) -> Path:
    by_hand = Path(__file__).with_name("hip.cpp").read_text() if soname == RUNTIME else ""
    names = ", ".join(f"a{i}" for i in range(_ARGUMENTS))
    parameters = names.replace("a", "long a")
    # A surplus argument is whatever lies in its register or on the stack, and is never looked at.
    stubs = 'extern "C" int forward(const char*, const long*);\n' + "".join(
        f'extern "C" int {name}({parameters})'
        f'{{ long all[] = {{{names}}}; return forward("{name}", all); }}\n'
        for name in symbols
        if f" {name.removesuffix('R0600')}(" not in by_hand
    )
    versions = defaultdict(list)
    for name, version in symbols.items():
        versions[version].append(name)
    script = "".join(
        f"{version} {{ {'; '.join(own)}; }};\n" for version, own in versions.items() if version
    )

    def build(path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            texts = {"stubs.cpp": stubs, "hip.cpp": by_hand, "versions": script or "{ *; };"}
            for name, text in texts.items():
                Path(folder, name).write_text(text)
            link = f"-Wl,-soname,{soname},--version-script=versions"
            command = [
                "g++",
                "-shared",
                "-fPIC",
                f"-isystem{HEADERS}",
                "stubs.cpp",
                "hip.cpp",
                link,
            ]
            subprocess.run([*command, "-o", path], cwd=folder, check=True)

    return cached_build("rocm", (soname, stubs, by_hand, script), build)
