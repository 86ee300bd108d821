"""The kernels compile cleanly for GPUs that are not here, and their plans fit those GPUs."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import pytest

from cupyloss._core.dtypes import device_name
from cupyloss._core.layout import VECTOR_BYTES
from cupyloss._core.slots import FIRST_INPUT
from cupyloss._plan.device import STATIC_SHARED
from cupyloss._plan.launches import Kernel
from tests import emulator, toolchain
from tests.arrays import FLOATS
from tests.compilers import flight
from tests.compilers.__main__ import main
from tests.compilers.binaries import AmdBinary, read_amd, read_nvidia
from tests.compilers.covering import covering_sets, operands
from tests.compilers.recorder import Record, record_everything
from tests.compilers.targets import CARDS, COVERING_TARGETS, TARGETS, Target
from tests.compilers.toolchains import CLANG, HIPRTC, NVDISASM, NVRTC_12, ROCM_7, CompileError
from tests.compilers.workloads import WORKLOADS

pytestmark = pytest.mark.compile

PRINCIPAL = Target(HIPRTC, "gfx942")
SCOPE = os.environ.get("CUPYLOSS_COMPILE", "covering")
GATED = {"covering": COVERING_TARGETS, "targets": TARGETS, "kernels": TARGETS}[SCOPE]
MAX_ARGUMENT_BYTES = 4096
# Kernels in one run of a compiler.
BATCH = 12
SKIP, FAIL = pytest.skip.Exception, pytest.fail.Exception
ITEMSIZE = {device_name(dtype): dtype.itemsize for dtype in FLOATS}


@cache
def records(arch: str) -> list[Record]:
    # The recorder keeps its arrays in the emulator's memory, and counts masks on it.
    emulator.require()
    return list(record_everything(CARDS[arch]))


def first_calls(arch: str) -> dict[Kernel, str]:
    calls: dict[Kernel, str] = {}
    for each in records(arch):
        calls.setdefault(each.launch.kernel, each.call)
    return calls


@cache
def shares(*peers: Target, beside: tuple[Target, ...] = ()) -> dict[Target, list[Kernel]]:
    """Share out among `peers` the variants that the targets `beside` them do not compile."""
    others = [kernel for target in beside for kernel in kernels_for(target)]
    sets = covering_sets(*(first_calls(peer.arch) for peer in peers), beside=others)
    return dict(zip(peers, sets, strict=True))


def kernels_for(target: Target) -> dict[Kernel, str]:
    """Return the kernels that `target` is to compile, each with a call that launches it."""
    calls = first_calls(target.arch)
    if SCOPE == "kernels":
        return calls
    if target.compiler is ROCM_7:
        # It is the one that users have, so it gets each skeleton at its real sizes. A Radeon gets
        # one kernel of each skeleton.
        calls = {
            k: call for k, call in calls.items() if call in WORKLOADS and "defaults" not in call
        }
        if target.arch != PRINCIPAL.arch:
            calls = dict({k.skeleton: (k, call) for k, call in calls.items()}.values())
        return calls
    real_sizes = Target(ROCM_7, PRINCIPAL.arch)
    if target == PRINCIPAL:
        chosen = shares(target, beside=(real_sizes,))[target]
    else:
        # The GPU suite runs on NVIDIA, so its compiler needs only the variants that AMD never gets.
        beside = (PRINCIPAL, real_sizes) if SCOPE == "covering" and not target.is_amd else ()
        peers = (x for x in GATED if x.is_amd == target.is_amd and x.compiler is not ROCM_7)
        chosen = shares(*(x for x in peers if x != PRINCIPAL), beside=beside)[target]
    return {kernel: calls[kernel] for kernel in chosen}


def require_disassembly(target: Target) -> None:
    target.compiler.require()
    if not (target.is_amd or NVDISASM.exists()):
        toolchain.unavailable("nvdisasm is missing: run `.ci/install-toolchains nvrtc`")


def promises_wide_loads(kernel: Kernel) -> bool:
    """Whether the planner found an input to be whole, aligned vectors."""
    config = dict(kernel.config)
    if "NegativeLogLikelihood" in config.get("Op", ""):
        return False  # It reads one element of each row.
    inputs = operands(config.get("Operands", ""))[
        FIRST_INPUT : FIRST_INPUT + 2 * config.get("kInputs", 0) : 2
    ]
    width = config.get("kWidth", VECTOR_BYTES)
    return any(
        access == "kVector" and width * ITEMSIZE.get(element, 0) >= VECTOR_BYTES
        for element, access in inputs + operands(config.get("Source", ""))
    )


def amd_faults(kernel: Kernel, binary: AmdBinary, wave: int) -> Iterator[str]:
    if binary.wave != wave:
        yield f"its wave has {binary.wave} lanes, not {wave}"
    packed = [(0, kernel.geometry_bytes), (kernel.geometry_bytes, kernel.argument_bytes)]
    if binary.arguments != packed:
        yield f"its arguments lie at {binary.arguments}, not {packed}"
    if binary.max_threads != kernel.max_threads:
        yield f"it takes blocks of {binary.max_threads}, not {kernel.max_threads}"
    if binary.static_shared > STATIC_SHARED:
        yield f"it has {binary.static_shared} bytes of static shared memory"
    if dict(kernel.config).get("Real") != "double" and (binary.uses_scratch or binary.spills):
        yield f"it has {binary.scratch} bytes of scratch and spills {binary.spills} registers"
    if any("flat_" in instruction for instruction in binary.code.instructions):
        yield "it reaches memory by flat addresses, which also wait on shared memory's counter"
    if promises_wide_loads(kernel) and not binary.code.wide_loads:
        yield "it has no load of 16 bytes"


def faults(target: Target, *kernels: Kernel) -> Iterator[tuple[Kernel, str]]:
    try:
        path = target.compile(*kernels)
    except CompileError as error:
        # Each alone shows whose fault it is. The first takes the blame if none does.
        own = [fault for k in kernels for fault in faults(target, k)] if kernels[1:] else []
        yield from own or [(kernels[0], str(error))]
        return
    if target.is_amd:
        for kernel, binary in zip(kernels, read_amd(path), strict=True):
            yield from ((kernel, fault) for fault in amd_faults(kernel, binary, target.device.wave))


@pytest.mark.parametrize("target", GATED, ids=str)
def test_kernels_compile_to_sound_code(target):
    target.compiler.require()
    calls = kernels_for(target)
    kernels = list(calls)
    report = [
        f"{kernel.name} of {calls[kernel]}: {fault}"
        for first in range(0, len(kernels), BATCH)
        for kernel, fault in faults(target, *kernels[first : first + BATCH])
    ]
    assert not report, "\n".join(report)


@pytest.mark.parametrize("target", [PRINCIPAL, Target(CLANG, "gfx950")], ids=str)
def test_a_kernel_beside_others_gets_its_own_code(target):
    """Its neighbours may cost it a few instructions or registers, but nothing that is gated."""
    target.compiler.require()
    kernels = list(kernels_for(target))[:4]
    alone = [binary for kernel in kernels for binary in read_amd(target.compile(kernel))]
    for together, own in zip(read_amd(target.compile(*kernels)), alone, strict=True):
        assert replace(together, code=None, registers=0) == replace(own, code=None, registers=0)
        assert len(together.code.wide_loads) == len(own.code.wide_loads)
        assert len(together.code.instructions) == pytest.approx(len(own.code.instructions), 0.05)
        assert own.code.loads


@pytest.mark.parametrize("card", flight.CARDS, ids=lambda card: card.target.arch)
def test_the_headline_keeps_enough_bytes_in_flight_for_amds_bandwidth(card):
    emulator.require()
    card.target.compiler.require()
    nbytes = {str(x.case): x.threads * x.thread_bytes for x in flight.flights(card)}
    assert nbytes and {case: n for case, n in nbytes.items() if n < card.needed} == {}


def test_gfx950_rounds_to_bfloat16_in_one_instruction():
    target = Target(CLANG, "gfx950")
    target.compiler.require()
    kernels = [k for k, call in first_calls(target.arch).items() if call == "capped"]
    instructions = read_amd(target.compile(kernels[0]))[0].code.instructions
    assert any(text.startswith("v_cvt_pk_bf16_f32") for text in instructions)


def test_long_rows_hardly_spill_on_nvidia():
    """They take all registers, and spilling one batch costs a quarter of their speed."""
    target = Target(NVRTC_12, "sm_90")
    require_disassembly(target)
    spilled = {
        each.call: read_nvidia(target.compile(each.launch.kernel)).scratch
        for each in records(target.arch)
        if each.call in WORKLOADS
        and "defaults" not in each.call
        and dict(each.launch.kernel.config).get("kStashes")
    }
    assert max(spilled.values()) <= 32, spilled


@pytest.mark.parametrize("arch", CARDS)
def test_plans_keep_to_the_limits_of_the_card(arch):
    assert {each.call for each in records(arch)} >= set(WORKLOADS)
    for call, device, launch, argument_bytes in records(arch):
        kernel, threads = launch.kernel, launch.threads[0] * launch.threads[1]
        where = f"{kernel.name} of {call}"
        assert 0 < threads <= min(kernel.max_threads, device.max_threads), where
        assert threads % device.wave == 0, where
        # HIP counts a grid in threads, in 32 bits.
        assert 0 < launch.blocks * threads < 2**32, where
        assert kernel.cluster <= device.cluster_blocks, where
        assert launch.blocks % kernel.cluster == 0, where
        assert 0 <= launch.shared <= device.shared_per_block, where
        assert len(launch.geometry) == kernel.geometry_bytes, where
        assert argument_bytes == kernel.argument_bytes, where
        assert len(launch.geometry) + argument_bytes <= MAX_ARGUMENT_BYTES, where


def test_targets_share_out_the_variants_and_each_sees_every_operator():
    def kernel(operator, depth):
        return Kernel("k", ("map.hip", operator), "Map", (("kDepth", depth),), 256, 8, 8)

    common = [kernel(operator, depth) for operator in "ab" for depth in range(6)]
    first, second = covering_sets(common, [*common, kernel("a", 6)], beside=[kernel("a", 0)])
    assert sorted(dict(k.config)["kDepth"] for k in first + second) == [1, 2, 3, 4, 5, 6]
    assert len(first) == len(second)
    assert {k.files[-1] for k in first} == {k.files[-1] for k in second} == {"a", "b"}


def test_the_principal_target_sees_every_skeleton_and_operator():
    texts = {name for kernel in kernels_for(PRINCIPAL) for name in kernel.files}
    sources = toolchain.CHECKOUT / "kernels_src"
    entries = [path for path in sources.glob("*/*") if "static void run(" in path.read_text()]
    wanted = {str(p.relative_to(sources)) for p in (*entries, *sources.glob("losses/*"))}
    # The one is only ever included by others.
    assert wanted - texts == {"losses/logit_transform.hip"}
    assert any(map(promises_wide_loads, kernels_for(PRINCIPAL)))


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("*a.data == g.count;", "warning"),
        ("volatile int x[64]; x[g.count] = 1; *a.data = x[*a.data];", "bytes of scratch"),
        ("__shared__ volatile int x[2048]; x[g.count] = 1;", "static shared memory"),
        ("*a.data += g.count;", "no load of 16 bytes"),
    ],
)
def test_the_gates_find_a_planted_fault(tmp_path, text, fault):
    HIPRTC.require()
    source = tmp_path / "planted.hip"
    source.write_text(f"""
        template <class> struct Planted {{
          struct Geometry {{ long long count; }};
          struct Arguments {{ int* data; }};
          DEVICE static void run(const Geometry& g, const Arguments& a) {{ {text} }}
        }};""")
    config = (("Source", "Operand<float, kVector>"),)
    kernel = Kernel("planted", ("core/storage.hip", str(source)), "Planted", config, 256, 8, 8)
    sound = records(PRINCIPAL.arch)[0].launch.kernel
    found = list(faults(PRINCIPAL, sound, kernel, sound))
    assert {blamed for blamed, _ in found} == {kernel}
    assert any(fault in text for _, text in found)


@pytest.mark.parametrize(("ci", "outcome"), [("", SKIP), ("true", FAIL)])
def test_a_missing_compiler_names_the_command_that_installs_it(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PATH", "")
    # Both are caught, or a wrong skip would skip this test too.
    with pytest.raises((SKIP, FAIL), match="install-toolchains hiprtc") as caught:
        HIPRTC.require()
    assert caught.type is outcome


@pytest.mark.parametrize("target", [PRINCIPAL, Target(NVRTC_12, "sm_90")], ids=str)
def test_the_report_finds_the_main_loop(target, capsys):
    emulator.require()
    require_disassembly(target)
    main(["focal-bfloat16-*", "--target", str(target)])
    report = capsys.readouterr().out
    assert re.search(r"[1-9]\d+ registers, 0 bytes of scratch", report)
    assert re.search(r"loop at .* ([1-9]\d*) global loads \(\1 of 16 bytes\)", report)
