"""Assemble the text of one kernel from the files in ``kernels_src``."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from cupyloss._plan.launches import Kernel

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the sources inside the package; a checkout has them beside it.
_ROOT = (_PACKAGE if (_PACKAGE / "kernels_src").is_dir() else _PACKAGE.parent) / "kernels_src"
_INCLUDE = re.compile(r'#include "(.+)"')


def compile_options(wave: int) -> tuple[str, ...]:
    return ("--std=c++17", f"-DCUPYLOSS_WAVE={wave}")


def assemble(kernel: Kernel) -> str:
    """Return one self-contained text, since CuPy's disk cache does not see included files."""
    seen: set[str] = set()
    lines = [line for name in kernel.files for line in _expand(name, seen)]
    members = "\n".join(_member(name, value) for name, value in kernel.config)
    offsets = "\n".join(f"CUPYLOSS_PACKED({name}, {offset});" for name, offset in kernel.members)
    bounds = f"__launch_bounds__({kernel.max_threads})"
    if kernel.cluster > 1:
        bounds += f" __cluster_dims__({kernel.cluster}, 1, 1)"
    # An extern "C" entry needs no name expression, which would bypass the disk cache on HIP.
    entry = f"""\
#line 1 "{kernel.name}"
namespace cupyloss {{
{kernel.text}struct Config {{
{members}
}};
using Skeleton = {kernel.skeleton}<Config>;
static_assert(sizeof(Skeleton::Geometry) == {kernel.geometry_bytes}, "the host packs otherwise");
static_assert(sizeof(Skeleton::Arguments) == {kernel.argument_bytes}, "the host packs otherwise");
{offsets}
}}
extern "C" __global__ void {bounds} {kernel.name}(
    const cupyloss::Skeleton::Geometry geometry, const cupyloss::Skeleton::Arguments arguments) {{
  cupyloss::Skeleton::run(geometry, arguments);
}}
"""
    return "\n".join([*lines, entry])


def _member(name: str, value: str | int | bool) -> str:
    if isinstance(value, str):
        return f"  using {name} = {value};"
    return f"  static constexpr {type(value).__name__} {name} = {str(value).lower()};"


def _expand(name: str, seen: set[str]) -> Iterator[str]:
    """Yield a file's lines with its includes in place, marked so that errors name real lines."""
    if name in seen:
        return
    seen.add(name)
    yield f'#line 1 "{name}"'
    for number, line in enumerate(_read(name), start=1):
        if included := _INCLUDE.match(line):
            yield from _expand(included[1], seen)
            yield f'#line {number + 1} "{name}"'
        else:
            yield "" if line == "#pragma once" else line


@cache
def _read(name: str) -> list[str]:
    return (_ROOT / name).read_text(encoding="utf-8").splitlines()
