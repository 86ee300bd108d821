"""The table of cases reaches every strategy, kernel and switch. Nothing is compiled to find out."""

import re
from collections import defaultdict
from functools import cache

import pytest

from cupyloss._plan.elements import strategies as elements
from cupyloss._plan.packing import Access
from cupyloss._plan.rows import strategies as rows
from cupyloss._plan.scatter import strategies as scatter
from tests.arrays import F32
from tests.cases import CASES, SMALL, WIDE
from tests.compilers.recorder import plans_of, record, record_case
from tests.compilers.targets import CARDS
from tests.compilers.workloads import WORKLOADS, sparse_plan
from tests.emulator import Emulator
from tests.toolchain import CHECKOUT

pytestmark = pytest.mark.emulator
both_waves = pytest.mark.parametrize("wave", [32, 64])


@cache
def plans(wave):
    """Every plan of the cases that the emulator runs at `wave`, by case."""
    # A sparse gradient fits no case. `test_sparse_gradients` runs it on these devices.
    device = Emulator(wave, **(SMALL if wave == 64 else WIDE)).device
    own = {"sparse": [sparse_plan((9000, 30_000, 12), F32, device)]}
    return own | {case.id: plans_of(case) for case in CASES if case.wave == wave}


def kernels(*waves, operator=None):
    return [
        launch.kernel
        for wave in waves
        for own in plans(wave).values()
        for plan in own
        for launch in plan.launches
        if operator is None or launch.kernel.name.startswith(operator)
    ]


@both_waves
def test_every_strategy(wave):
    names = {
        strategy.name for family in (elements, rows, scatter) for strategy in family.STRATEGIES
    }
    # Only calls in two stages reach this one, and test_stages.py has those.
    names.remove("rows, with kept sums")
    assert {plan.strategy for own in plans(wave).values() for plan in own} >= names


@both_waves
def test_every_skeleton(wave):
    # A skeleton is a struct with a `run`, in one of the families' folders. Each loss that has
    # kernels of its own has tests of its own too.
    paths = (CHECKOUT / "kernels_src").glob("*/*.hip")
    text = "\n".join(path.read_text() for path in paths if path.parent.name not in ("core", "own"))
    structs = re.findall(r"^struct (\w+)[^;{]*\{\n(.*?)^\};", text, re.MULTILINE | re.DOTALL)
    skeletons = {name for name, body in structs if "static void run(" in body}
    assert {kernel.skeleton for kernel in kernels(wave)} == skeletons


def test_every_switch_of_the_sources_both_ways():
    seen = defaultdict(set)
    for kernel in kernels(32, 64):
        text = (CHECKOUT / "kernels_src" / kernel.files[0]).read_text()
        for name, value in kernel.config:
            if isinstance(value, bool) or name == "Index":
                # One that the skeleton's own file does not read counts for all skeletons together.
                seen[kernel.files[0] if f"C::{name}" in text else "any", name].add(value)
    # The planner gives the first no such rows. The second is a constant of the atomics.
    del seen["rows/grouped.hip", "kWeighsColumns"], seen["any", "kCrosswise"]
    # Only the skeletons that hold whole rows, and so read it themselves, take both sweeps.
    del seen["any", "kBothSweeps"]
    assert [key for key, values in seen.items() if len(values) == 1] == []


@pytest.mark.parametrize("skeleton", ["ElementsPacks", "RowsDirect"])
def test_every_way_to_reach_an_operand(skeleton):
    own = (dict(x.config)["Operands"] for x in kernels(32, 64) if x.skeleton == skeleton)
    operands = " ".join(own)
    assert {access for access in Access if access not in operands} <= {Access.COUNTER}


@pytest.mark.parametrize("probe", ["labelled_probe", "paired_probe"])
def test_each_probe_goes_through_every_kernel_of_rows(probe):
    wanted = {x.skeleton for x in kernels(32, 64) if x.skeleton.startswith("Rows")} | {"Fold"}
    wanted -= {"RowsGrouped"} if probe == "labelled_probe" else set()
    assert {kernel.skeleton for kernel in kernels(32, 64, operator=probe)} == wanted


@both_waves
def test_split_rows_are_summed_by_the_last_of_several_blocks(wave):
    launches = [x for own in plans(wave).values() for plan in own for x in plan.launches]
    merges = [x.kernel for x in launches if x.kernel.skeleton == "RowsMerge" and x.blocks > 1]
    assert any(dict(kernel.config)["kReduces"] for kernel in merges)


def test_clusters_run_where_the_card_has_them():
    def sizes(arch):
        cases = (case for case in CASES if "clustered" in case.id)
        return {x.launch.kernel.cluster for case in cases for x in record_case(case, CARDS[arch])}

    # Which sizes are best is a matter of tuning, but a GPU must test those that real calls get.
    real = (x for name, run in WORKLOADS.items() for x in record(name, run, CARDS["sm_90"]))
    assert {1} < {x.launch.kernel.cluster for x in real} <= sizes("sm_90")
    assert sizes("sm_75") == sizes("gfx942") == {1}
