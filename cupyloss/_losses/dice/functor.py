"""What the Dice loss and the sums of its blocks have in common."""

from cupyloss._core.functor import Functor, Own
from cupyloss._core.operands import PREDICTIONS, PROBABILITIES
from cupyloss._losses.dice import cpu, plan, problem

FUNCTOR = Functor(
    "dice", "Dice", cpu.run, own=Own(problem.DiceProblem, plan.plan, plan.buffers, problem.samples)
)
INPUTS = {"logits": PREDICTIONS, "targets": PROBABILITIES}
