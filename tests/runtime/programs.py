"""Runs each family's three passes on the GPU, and prints a digest of the results. Tests start it as a process."""

from hashlib import sha256

import jax
import numpy as np

from tests import card
from tests.harness import Expectation, Pick, draw, passes, running_on
from tests.layers import showcase


def program(family):
    """A compiled function, and its expectations for two sets of inputs."""
    case = showcase(family)
    drawn = [draw(case, "bfloat16", integers=False, seed=seed) for seed in range(2)]
    with running_on("gpu", Pick(family=family)):
        # With these options XLA records even a short program into a CUDA graph.
        compiled = jax.jit(passes(case)).lower(*drawn[0]).compile({"xla_gpu_graph_min_graph_size": 1})
    return compiled, [Expectation(case, inputs) for inputs in drawn]


def digest(results):
    return sha256(b"".join(np.asarray(each).tobytes() for each in jax.tree.leaves(results))).hexdigest()


def run(family):
    compiled, (expectation, _) = program(family)
    return digest(compiled(*expectation.inputs))


if __name__ == "__main__":
    print(*map(run, card.families("gpu")))
