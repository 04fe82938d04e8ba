"""The config and the cost of common/epilogue.cuh and common/moments.cuh, which all families use."""

from jaxconv.kernels.source import CType
from jaxconv.plan import Buffer
from jaxconv.problem import ITEMSIZE, NO_EPILOGUE, Activation, Epilogue, Problem

_ACTIVATION_INSTRUCTIONS = {Activation.RELU: 1, Activation.LEAKY_RELU: 3, Activation.GELU: 12, Activation.SILU: 12}


def stored_dtype(problem: Problem, splits: int) -> str:
    """The type that the first launch writes."""
    return problem.out_dtype if splits == 1 else problem.sum_dtype


def buffers(epilogue: Epilogue) -> dict[str, int]:
    """The indices of the further operands and results. They follow the four that every call has, and 0 means none."""
    present = {
        "bias": epilogue.bias,
        "residual": epilogue.residual,
        "kept": epilogue.keeps_sum,
        "statistics": epilogue.statistics,
    }
    names = [name for name, is_present in present.items() if is_present]
    return {name: len(Buffer) + names.index(name) if name in names else 0 for name in present}


def epilogue_config(problem: Problem, splits: int = 1, moment_parts: int = 0) -> dict[str, object]:
    """The epilogue of a split sum belongs to the launch that adds the parts."""
    epilogue = problem.epilogue if splits == 1 else NO_EPILOGUE
    return {f"{name}_buffer": index for name, index in buffers(epilogue).items()} | {
        "Sum": CType[problem.sum_dtype],
        "Out": CType[stored_dtype(problem, splits)],
        "Bias": CType[epilogue.bias or problem.dtype],
        "Residual": CType[epilogue.residual or problem.dtype],
        "activation": epilogue.activation,
        "splits": splits,
        "result_elements": problem.elements(problem.kind.result),
        "channels": result_channels(problem),
        "merges_pixels": problem.epilogue.pixels > 1,
        "moment_parts": moment_parts * epilogue.pixels * epilogue.statistics,
    }


def instructions(epilogue: Epilogue) -> int:
    """For each value, beyond those that round and store it."""
    additions = bool(epilogue.bias) + 2 * bool(epilogue.residual)
    return (
        additions + _ACTIVATION_INSTRUCTIONS.get(epilogue.activation, 0) + epilogue.keeps_sum + 5 * epilogue.statistics
    )


def moments_shared_bytes(problem: Problem, threads: int) -> int:
    return problem.epilogue.statistics * 4 * threads * record_bytes(problem)


def result_channels(problem: Problem) -> int:
    return problem.shape(problem.kind.result)[-1] // problem.epilogue.pixels


def record_bytes(problem: Problem) -> int:
    return 4 * ITEMSIZE[problem.sum_dtype]
