"""Optimise bitcode and generate a code object with the LLVM of ROCm 7, by its C interface.

Usage: python codegen.py <library> <architecture> <bitcode> <output>
"""

import ctypes
import subprocess
import sys
from ctypes import byref, c_char_p, c_void_p

_TRIPLE = b"amdgcn-amd-amdhsa"
_AGGRESSIVE, _POSITION_INDEPENDENT, _OBJECT_FILE = 3, 2, 1


def main(path: str, arch: str, bitcode: str, output: str) -> None:
    llvm, message = ctypes.CDLL(path), c_char_p()

    def new(name: str, *arguments: object) -> c_void_p:
        function = getattr(llvm, f"LLVM{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def check(name: str, *arguments: object) -> None:
        if getattr(llvm, f"LLVM{name}")(*arguments, byref(message)):
            sys.exit(f"LLVM{name}: {message.value}")

    for part in ("TargetInfos", "Targets", "TargetMCs", "AsmPrinters", "AsmParsers"):
        getattr(llvm, f"LLVMInitializeAll{part}")()
    # As ROCm's own driver does for HIP.
    options = (c_char_p * 2)(b"llvm", b"-amdgpu-internalize-symbols")
    llvm.LLVMParseCommandLineOptions(len(options), options, None)
    buffer, module, target = c_void_p(), c_void_p(), c_void_p()
    check("CreateMemoryBufferWithContentsOfFile", bitcode.encode(), byref(buffer))
    check("ParseIRInContext", new("ContextCreate"), buffer, byref(module))
    check("GetTargetFromTriple", _TRIPLE, byref(target))
    machine = new(
        "CreateTargetMachine",
        target,
        _TRIPLE,
        arch.encode(),
        b"",
        _AGGRESSIVE,
        _POSITION_INDEPENDENT,
        0,
    )
    passes = new("CreatePassBuilderOptions")
    llvm.LLVMPassBuilderOptionsSetSLPVectorization(passes, True)
    if new("RunPasses", module, b"default<O3>", machine, passes):
        sys.exit("LLVMRunPasses failed")
    check("TargetMachineEmitToFile", machine, module, output.encode(), _OBJECT_FILE)
    subprocess.run(["ld.lld-22", "-shared", output, "-o", output], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
