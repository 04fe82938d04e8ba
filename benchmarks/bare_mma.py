"""Prints the rate of a loop that holds nothing but mma.sync in bfloat16. No kernel of the mma family can be faster."""

from pathlib import Path

from benchmarks.trials import timed
from jaxconv.kernels.source import kernel_source
from jaxconv.plan import Launch, Plan
from jaxconv.problem import Axis, Pass, Problem
from jaxconv.runtime import device

_THREADS, _ROUNDS = 256, 4000  # It takes about a millisecond, as a wide layer does.


def main() -> None:
    blocks, config = device.needed_gpu("the benchmark", None).sms, {"threads": _THREADS, "rounds": _ROUNDS}
    source = kernel_source(str(Path(__file__).with_suffix(".cuh")), "bare_mma", "bare_mma", config)
    buffers = Problem(Pass.FORWARD, 1, 1, 1, 64, 64, (Axis(1024, 1),), "bfloat16", "bfloat16")
    ((us,),) = timed([(buffers, [Plan((Launch("bare_mma", source, blocks, _THREADS, 0),))])], 9)
    print(f"{blocks * _THREADS // 32 * _ROUNDS * 2 * 64 * 64 * 16 / us / 1e6:.0f} TFLOP/s")


if __name__ == "__main__":
    main()
