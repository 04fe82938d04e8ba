"""What `compare` returns, and how it prints."""

from collections import defaultdict
from dataclasses import dataclass

from tabulate import tabulate

from jaxconv.comparison.agreement import Difference
from jaxconv.comparison.profile import Kernel

_SHOWN_KERNELS, _SHOWN_RESULTS, _LONGEST_NAME = 5, 3, 48


@dataclass(frozen=True)
class Side:
    """`step_ms` is by the wall clock, with calls in a row. `first_call_s` counts tracing and compiling."""

    step_ms: float
    busy_ms: float
    first_call_s: float
    peak_bytes: int


@dataclass(frozen=True, repr=False)
class Comparison:
    """`kernels_ms` and `xla_kernels` are parts of a step with jaxconv. `differences` has an entry for each result."""

    lax: Side
    jaxconv: Side
    kernels_ms: float
    xla_kernels: tuple[Kernel, ...]
    differences: tuple[Difference, ...]

    @property
    def speed_up(self) -> float:
        return self.lax.step_ms / self.jaxconv.step_ms

    @property
    def host_ms(self) -> float:
        """The time in each step for which the GPU waits for the host."""
        return max(0.0, self.jaxconv.step_ms - self.jaxconv.busy_ms)

    @property
    def agrees(self) -> bool:
        return all(each.agrees for each in self.differences)

    def __repr__(self) -> str:
        sides = [
            (name, side.step_ms, side.busy_ms, side.first_call_s, side.peak_bytes / 2**20)
            for name, side in (("lax", self.lax), ("jaxconv", self.jaxconv))
        ]
        headers = ("", "step, ms", "GPU busy, ms", "first call, s", "peak memory, MiB")
        lines = defaultdict[str, list[Kernel]](list)
        for each in self.xla_kernels:
            lines[each.source or each.name].append(each)
        shown = sorted(map(_together, lines.values()), key=lambda each: -each.ms)[:_SHOWN_KERNELS]
        others_ms = self.jaxconv.busy_ms - self.kernels_ms - sum(each.ms for each in shown)
        parts = [
            ("jaxconv's kernels", self.kernels_ms, ""),
            *((f"XLA: {each.name}", each.ms, each.source) for each in shown),
            *[("XLA's other kernels", max(0.0, others_ms), "")] * (len(lines) > len(shown)),
            ("waiting for the host", self.host_ms, ""),
        ]
        return "\n\n".join(
            [
                f"With jaxconv a step is {self.speed_up:.2f} times as fast. {self._verdict()}",
                tabulate(sides, headers, floatfmt=("", ".2f", ".2f", ".1f", ",.0f")),
                tabulate(parts, ("where jaxconv's step goes", "ms", "source"), floatfmt=".2f"),
            ]
        )

    def _verdict(self) -> str:
        wrong = sorted(
            (each for each in self.differences if not each.agrees), key=lambda each: each.allowed / each.error
        )
        if not wrong:
            return "The results agree."
        lines = (
            f"\n  {each.name} is off by {each.error:.1%}, where lax's is off by {each.lax_error:.1%}."
            for each in wrong[:_SHOWN_RESULTS]
        )
        return f"But {len(wrong)} of its {len(self.differences)} results DISAGREE. Please report that.{''.join(lines)}"


def _together(kernels: list[Kernel]) -> Kernel:
    """Those of one line of the user's, which a model runs for each of its layers. The first is the largest."""
    name = kernels[0].name[:_LONGEST_NAME] + f" and {len(kernels) - 1} more" * (len(kernels) > 1)
    return Kernel(name, sum(each.ms for each in kernels), kernels[0].source)
