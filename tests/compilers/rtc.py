"""Compile stdin with hiprtc or NVRTC, whose interfaces differ only in names. The log is stderr.

Usage: python rtc.py <library> <output> <option>...

It is a process of its own because hiprtc crashes on what it does not know, and because two
versions of NVRTC cannot be relied on to share one.
"""

import ctypes
import os
import sys


def main(path: str, output: str, *options: str) -> int:
    library = ctypes.CDLL(path)
    prefix, product = "nvrtc", "CUBIN"
    if "hiprtc" in os.path.basename(path):
        prefix, product = "hiprtc", "Bitcode" if "-fgpu-rdc" in options else "Code"
    program = ctypes.c_void_p()

    def call(name: str, *arguments: object) -> int:
        return getattr(library, prefix + name)(*arguments)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        call(f"Get{what}", program, buffer)
        return buffer.raw[: size.value]

    call("CreateProgram", ctypes.byref(program), sys.stdin.buffer.read(), b"kern.cu", 0, None, None)
    encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    status = call("CompileProgram", program, len(options), encoded)
    sys.stderr.buffer.write(fetch("ProgramLog").rstrip(b"\0"))
    if status == 0:
        with open(output, "wb") as file:
            file.write(fetch(product))
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
