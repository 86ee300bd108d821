"""The table of cases reaches every regime, kernel and stage. Nothing is compiled to find out."""

import re
from collections import defaultdict
from functools import cache
from itertools import product
from pathlib import Path

import pytest

from cupyloss._planners.packing import Access
from tests.cases import CASES
from tests.compilers.recorder import plans_of, record_case
from tests.compilers.targets import CARDS

pytestmark = pytest.mark.emulator

SKELETONS = Path(__file__).parent.parent / "kernels_src" / "skeletons"
REGIMES = {
    "fold",
    *(f"map, {name}" for name in ("packs", "scalars", "patches", "staged", "tiles")),
    *(f"map, {name} packs" for name in ("straddling", "peeled")),
    *(f"rows, {team}{edges}" for team in ("wave", "block", "long") for edges in ("", ", peeled")),
    *(f"rows, {name}, split" for name in ("long", "long, peeled", "across", "streamed tiles")),
    "rows, across",
    "rows, grouped",
    "rows, short",
    "rows, slabs",
    "rows, tiles",
    "rows, streamed tiles",
    "mask",
    "check",
    *(f"scatter, {name}" for name in ("nothing", "assign", "pad", "unique", "atomics")),
    *(f"scatter, {name}" for name in ("local", "buckets", "sorted", "across", "bands")),
}
# Every kernel of a loss is handed these switches, and most have no use for them.
HANDED_TO_ALL = {"kMeanByWeight", "kPositive", "kMayMask", "kWeighsColumns"}
LATER_STAGES = {"Sum", "Fold", "RowWeights", "RowMerge"}


@cache
def plans(wave=None):
    """Every plan of the cases that the emulator runs at `wave`, or of all."""
    if wave is None:
        return plans(32) + plans(64)
    found = []
    for case in CASES:
        if case.wave == wave:
            found += plans_of(case)
    return found


def launches(wave=None):
    return [launch for plan in plans(wave) for launch in plan.launches]


def configs(skeleton):
    return [dict(x.kernel.config) for x in launches() if x.kernel.skeleton == skeleton]


@pytest.mark.parametrize("wave", [32, 64])
def test_every_regime_at_both_waves(wave):
    assert {plan.regime for plan in plans(wave)} == REGIMES


@pytest.mark.parametrize("wave", [32, 64])
def test_every_kernel_at_both_waves(wave):
    # A kernel is a struct with a `run`.
    text = "\n".join(path.read_text() for path in SKELETONS.glob("*.hip"))
    structs = re.findall(r"^struct (\w+)[^;{]*\{\n(.*?)^\};", text, re.MULTILINE | re.DOTALL)
    kernels = {name for name, body in structs if "void run(" in body}
    assert {launch.kernel.skeleton for launch in launches(wave)} == kernels


def test_every_switch_of_every_kernel_both_ways():
    seen = defaultdict(set)
    for launch in launches():
        for name, value in launch.kernel.config:
            if isinstance(value, bool) or name == "Index":
                skeleton = launch.kernel.skeleton
                is_pooled = name in HANDED_TO_ALL or (skeleton in LATER_STAGES and name != "Index")
                seen["any" if is_pooled else skeleton, name].add(value)
    # These are constants of their planners.
    del seen["RowsTiled", "kLeaps"], seen["ScatterLocal", "kSortsValues"]
    del seen["AtomicAdd", "kCrosswise"], seen["RowsGrouped", "kIgnores"]
    del seen["BucketSums", "kSortsValues"], seen["BucketMerge", "kSortsValues"]
    del seen["BucketTiles", "Index"], seen["BucketSums", "Index"], seen["BucketMerge", "Index"]
    # `test_hard_inputs` has the number 0 as a weight.
    seen = {key: values for key, values in seen.items() if key[1] != "kMasksAll"}
    del seen["RowsSpread", "kDifferentiates"], seen["RowsSpread", "kKeepsStates"]
    assert [key for key, values in seen.items() if len(values) == 1] == []


@pytest.mark.parametrize("skeleton", ["Map", "RowsDirect"])
def test_every_way_to_reach_an_operand(skeleton):
    operands = " ".join(config["Operands"] for config in configs(skeleton))
    assert [access for access in Access if access not in operands] == []


@pytest.mark.parametrize(
    ("skeleton", "name", "count"),
    [
        ("Map", "kSpan", 4),
        ("RowsDirect", "kPhase", 3),
        ("RowsDirect", "kEdges", 2),
        ("RowsShort", "kWidth", 3),
        ("RowsShort", "kRun", 3),
        ("RowsShort", "kDepth", 3),
        ("RowsShort", "kGatheredSlots", 3),
        ("RowsTiled", "kPhase", 3),
        ("RowsTiled", "kRowsPerTeam", 4),
        ("RowsTiled", "kLanes", 4),
        ("Fold", "kSource", 3),
        ("Fold", "kWidth", 4),
        ("ScatterLocal", "kGroups", 2),
        ("ScatterAcross", "kEntryWidth", 3),
        ("ScatterAcross", "kWidth", 3),
        ("ScatterSorted", "kGroups", 4),
        ("ScatterSorted", "kDenseLanes", 3),
        ("RadixMove", "kDigits", 3),
        ("RadixMove", "kDepth", 3),
    ],
)
def test_every_phase_and_form(skeleton, name, count):
    assert len({config[name] for config in configs(skeleton)}) >= count


@pytest.mark.parametrize("wave", [32, 64])
@pytest.mark.parametrize(
    "stages",
    [
        "Map Sum",
        "RowsDirect Sum",
        "RowsGrouped Sum",
        "RowsGrouped Fold",
        "RowsShort Sum",
        "RowsTiled Sum",
        "RowWeights Sum",
        "RadixMove RadixCount",
        "ScatterSorted ScatterCarries",
    ],
)
def test_every_stage_of_every_sum(wave, stages):
    sequences = [" ".join(x.kernel.skeleton for x in plan.launches) for plan in plans(wave)]
    assert any(stages in sequence for sequence in sequences)


@pytest.mark.parametrize("wave", [32, 64])
def test_split_rows_are_summed_by_the_last_of_several_blocks(wave):
    merges = [x for x in launches(wave) if x.kernel.skeleton == "RowMerge" and x.blocks > 1]
    assert any(dict(x.kernel.config)["kReduces"] for x in merges)


def test_every_size_of_cluster_where_the_card_has_them():
    def clusters(arch):
        cases = (case for case in CASES if "clustered" in case.id)
        kernels = (x.launch.kernel for case in cases for x in record_case(case, CARDS[arch]))
        return {(kernel.skeleton, kernel.cluster) for kernel in kernels if kernel.cluster > 1}

    assert clusters("sm_90") == set(product(("RowsDirect", "RowsAcross"), (2, 4, 8)))
    assert clusters("sm_75") == clusters("gfx942") == set()


@pytest.mark.parametrize("wave", [32, 64])
def test_long_rows_with_and_without_a_stash(wave):
    long = [launch for launch in launches(wave) if dict(launch.kernel.config).get("kLong")]
    assert {launch.shared > 0 for launch in long} == {False, True}
