"""Times the first call of a ResNet-50 training step, which traces and compiles it, each time in a new process."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import jax

from benchmarks import results, tables
from benchmarks.training import MODELS

# In this order, so that the last finds the kernels that the one before it compiled.
RUNS = {"lax": "lax", "cold": "drop_in", "warm": "drop_in"}


def first_call_s(variant: str) -> float:
    model = MODELS["resnet50"]
    arguments, start = jax.block_until_ready(model.arguments(variant)), time.perf_counter()
    jax.block_until_ready(model.step(variant)(*arguments))
    return time.perf_counter() - start


def main(argv: Sequence[str] | None = None) -> None:
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    parser = results.parser(__doc__, "runs")
    arguments, rows = parser.parse_args(argv), []
    with tempfile.TemporaryDirectory() as folder:
        # The driver keeps a cache too, which NVRTC also uses.
        os.environ |= {"JAXCONV_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for name, variant in results.chosen(parser, arguments.patterns, RUNS).items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows.append(
                    {
                        "run": name,
                        "s": round(process.submit(first_call_s, variant).result(), 1),
                        "cores": len(os.sched_getaffinity(0)),
                    }
                )
    results.write(arguments.json, "start_up", rows)
    print(tables.start_up(rows))


if __name__ == "__main__":
    main()
