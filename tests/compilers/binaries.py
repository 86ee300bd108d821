"""Read code objects: their resources, their instructions and the loops among those."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.compilers.toolchains import NVDISASM, OBJDUMP, READELF

_AMD_FUNCTION = re.compile(r"^\w+ <(?!L\d+>)(.+)>:$", re.M)
_AMD_LINE = re.compile(r"^(?:\w+ <(?P<label>L\d+)>:|\t(?P<instruction>.+?) *//)", re.M)
_NVIDIA_LINE = re.compile(r"^(?:\.(?P<label>L_x_\d+):| +/\*\w+\*/ +(?P<instruction>.+?) *;)", re.M)
_BRANCH = re.compile(r"(?:s_c?branch|\bBRA\b).*\b(L\d+|L_x_\d+)\b")
_GLOBAL_LOAD = re.compile(r"\b(?:global|flat|buffer)_load|\b(?:LD|LDG|LDGSTS)\.E")
_SCRATCH = re.compile(r"\b(?:scratch|buffer|flat)_(?:load|store)")
_WIDE = re.compile(r"_dwordx4|_b128|\.128")


@dataclass(frozen=True)
class Code:
    """A run of instructions, with the position of each label among them."""

    instructions: list[str]
    labels: dict[str, int]

    @classmethod
    def parse(cls, listing: str, line: re.Pattern[str]) -> "Code":
        code = cls([], {})
        for match in line.finditer(listing):
            if match["label"]:
                code.labels[match["label"]] = len(code.instructions)
            elif match["instruction"] not in ("s_nop 0", "s_code_end", "NOP"):
                code.instructions.append(match["instruction"])
        return code

    @property
    def loads(self) -> list[str]:
        """The loads from global memory."""
        return list(filter(_GLOBAL_LOAD.search, self.instructions))

    @property
    def wide_loads(self) -> list[str]:
        """Those of 16 bytes."""
        return list(filter(_WIDE.search, self.loads))

    def loops(self) -> Iterator[tuple[int, "Code"]]:
        """Yield the start and body of each loop: from a label to the last branch back to it."""
        ends = {}
        for position, instruction in enumerate(self.instructions):
            if (branch := _BRANCH.search(instruction)) and self.labels[branch[1]] < position:
                ends[self.labels[branch[1]]] = position + 1
        for start, end in sorted(ends.items()):
            yield start, Code(self.instructions[start:end], {})


@dataclass(frozen=True)
class Binary:
    registers: int
    """Of each thread; on AMD the vector registers."""
    scratch: int
    """Bytes of each thread's stack, which lies in global memory."""
    code: Code


@dataclass(frozen=True)
class AmdBinary(Binary):
    spills: int
    wave: int
    max_threads: int
    static_shared: int
    arguments: list[tuple[int, int]]
    """The offset and size of each."""

    @property
    def uses_scratch(self) -> bool:
        """Hiprtc may reserve a frame for scalar registers that it then keeps in vector lanes."""
        return self.scratch > 0 and any(map(_SCRATCH.search, self.code.instructions))


def read_amd(path: Path) -> list[AmdBinary]:
    """Return the kernels in the order of their names."""
    _, *entries = re.split(r"^  - (?=\.)", _output(READELF, "--notes", path), flags=re.M)
    notes = {re.search(r"^    \.name: +(\w+)", entry, re.M)[1]: entry for entry in entries}
    _, *parts = _AMD_FUNCTION.split(_output(OBJDUMP, "-d", "--symbolize-operands", path))
    listings = dict(zip(parts[::2], parts[1::2], strict=True))
    return [_amd_binary(notes[name], listings[name]) for name in sorted(notes)]


def _amd_binary(notes: str, listing: str) -> AmdBinary:
    figures = {name: int(value) for name, value in re.findall(r"\.(\w+): +(\d+)$", notes, re.M)}
    arguments = re.findall(
        r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(?!hidden)\w", notes
    )
    return AmdBinary(
        registers=figures["vgpr_count"],
        scratch=figures["private_segment_fixed_size"],
        code=Code.parse(listing, _AMD_LINE),
        spills=figures["vgpr_spill_count"],
        wave=figures["wavefront_size"],
        max_threads=figures["max_flat_workgroup_size"],
        static_shared=figures["group_segment_fixed_size"],
        arguments=[(int(offset), int(size)) for offset, size in arguments],
    )


def read_nvidia(path: Path) -> Binary:
    listing = _output(NVDISASM, path)

    def attribute(name: str) -> int:
        return int(re.findall(rf"(?s)EIATTR_{name}\n.*?\.word\s+0x(\w+)", listing)[0], 16)

    return Binary(attribute("REGCOUNT"), attribute("FRAME_SIZE"), Code.parse(listing, _NVIDIA_LINE))


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)
