"""The prices by which work is divided between our calls and XLA, in microseconds."""

from dataclasses import dataclass
from enum import StrEnum
from math import inf

from jaxconv import cudnn, planner
from jaxconv.gpu import Gpu, arithmetic_us
from jaxconv.kernels.cost import LAUNCH_US, kernel_us
from jaxconv.kernels.sweep.plans import sweep_us
from jaxconv.plan import UnservedError
from jaxconv.problem import Problem
from jaxconv.sweep import Sweep

_XLA_FACTOR = 1.2  # On an H100, XLA's kernels between our passes take 1.1 to 1.4 times as long as their bytes.
_XLA_INSTRUCTIONS = 2  # For each of an epilogue's. XLA also rounds 16-bit values after every operation.
_XLA_SUMS = 2  # Over pixels, in one kernel. XLA reckons 16.5 KiB of shared memory for each, and allows 48.
_FILLING_SWEEPS = 3  # XLA reads and writes x to pad one axis, and its concatenations are slower than their bytes.
_LANES = 128  # The values for which an SM runs one instruction in a cycle.


class Decision(StrEnum):
    """What may take the place of XLA's work, if the price is right."""

    EPILOGUE = "an epilogue"
    PROLOGUE = "a prologue"
    SWEEP = "a sweep"
    BOTH = "one kernel for both gradients"
    WIDE_FILTER = "reading the filter in float32"
    PIECES = "a pass for each piece"
    ACCUMULATOR = "one pass for all pieces"
    PADDING = "the padding as the pass's own"
    UPSAMPLING = "a transposed layer"
    STRIPS = "strips for the padding"
    PADDED_STORE = "a store with the padding"
    PASS = "a pass"
    PARAMETERS = "the arithmetic on parameters"
    CHUNKS = "copying a symbolic batch in chunks"


# Prices are estimates, and these two change little else, so they must promise at least so many microseconds.
_LEAST_GAINS_US = {Decision.SWEEP: 3, Decision.PROLOGUE: 4}


@dataclass(frozen=True)
class Costs:
    """The prices on one GPU. If they are `strict`, no pass goes to lax.

    At a test's size few decisions pay, so tests have some taken `always`, or `never`.
    """

    gpu: Gpu
    always: frozenset[Decision] = frozenset()
    never: frozenset[Decision] = frozenset()
    strict: bool = False

    def call_us(self, problem: Problem) -> float:
        """The time of a pass, on lax if it would go there. Raises UnservedError if no kernel can run it."""
        return min(planner.picked(problem, self.gpu).cost_us, self._rival_us(problem))

    def kept_us(self, problem: Problem) -> float:
        """What is lost if a pass that would go to lax is kept on our kernels."""
        rival_us = self._rival_us(problem)
        if rival_us == inf or planner.takes_at_most(problem, self.gpu, rival_us):
            return 0
        return planner.picked(problem, self.gpu).cost_us - rival_us

    def _rival_us(self, problem: Problem) -> float:
        return inf if self.strict else cudnn.rival_us(problem, self.gpu)

    def sweep_us(self, sweep: Sweep) -> float:
        return sweep_us(sweep, self.gpu)

    def is_within(self, problem: Problem, time_us: float) -> bool:
        """Whether the call takes no longer than that, which is quicker to answer than how long it takes."""
        return self._rival_us(problem) <= time_us or planner.takes_at_most(problem, self.gpu, time_us)

    def copy_us(self, moved_bytes: float) -> float:
        """The time of a kernel that only reads and writes so many bytes, ours or XLA's."""
        return kernel_us(self.gpu, 0, moved_bytes)

    def filling_us(self, image_bytes: float) -> float:
        """XLA's time to pad one axis of an image with its own pixels."""
        return self.copy_us(_FILLING_SWEEPS * image_bytes)

    def xla_us(self, read_bytes: float, written_bytes: float = 0, instructions: float = 0, sums: int = 0) -> float:
        """XLA's time for pointwise work, whose `instructions` count all values.

        Each kernel that takes some of the `sums` reads the operands for itself, and one more launch finishes them.
        """
        cycles = _XLA_INSTRUCTIONS * instructions / (_LANES * self.gpu.sms)
        repeats_us = max(0, sums - 1) // _XLA_SUMS * kernel_us(self.gpu, 0, read_bytes)
        own_us = kernel_us(self.gpu, cycles, read_bytes + written_bytes)
        return _XLA_FACTOR * (own_us + repeats_us) + self.launches_us(sums > 0)

    def product_us(self, problem: Problem) -> float:
        """XLA's time for a 1x1 pass that the program has as a matrix product."""
        cycles = arithmetic_us(problem, self.gpu) * self.gpu.rates.cycles_per_us
        return _XLA_FACTOR * kernel_us(self.gpu, cycles, problem.least_bytes)

    def work_us(self, instructions: float) -> float:
        """What instructions add to a kernel that cannot hide them. They count all values."""
        return instructions / (_LANES * self.gpu.sms) / self.gpu.rates.cycles_per_us

    def launches_us(self, count: int) -> float:
        return count * LAUNCH_US

    def check_pays(self, decision: Decision, ours_us: float, without_us: float) -> None:
        """Raises UnservedError, with both prices, unless the decision is worth taking."""
        gain_us = _LEAST_GAINS_US.get(decision, 0)
        if decision in self.never or not (ours_us + gain_us < without_us or decision in self.always):
            margin = f", and must gain {gain_us}" * (gain_us > 0 and ours_us < without_us)
            raise UnservedError(f"{decision} would take {ours_us:.1f} us, against {without_us:.1f} without{margin}")
