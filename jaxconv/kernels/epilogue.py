"""The config, the cost and the memory of common/epilogue.cuh and common/moments.cuh, which all families use."""

from dataclasses import replace

from jaxconv.gpu import BYTES_PER_US
from jaxconv.kernels.cost import LAUNCH_US
from jaxconv.kernels.geometry import ceil_div
from jaxconv.kernels.source import CType, kernel_source
from jaxconv.plan import Buffer, Launch, Plan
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
        "channels": _channels(problem),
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
    return problem.epilogue.statistics * 4 * threads * _record_bytes(problem)


def moments_cost_us(problem: Problem, parts: int) -> float:
    return problem.epilogue.statistics * (
        LAUNCH_US + 4 * problem.instances * _workspace_bytes(problem, parts) / BYTES_PER_US
    )


def with_moments(plan: Plan, problem: Problem, parts: int) -> Plan:
    """Completes a plan whose launch writes `parts` moments for each channel, if statistics are wanted."""
    if not problem.epilogue.statistics:
        return plan
    lanes, threads = 2 if parts >= 64 else 16, 256
    name, config = "jaxconv_merge_moments", epilogue_config(problem, 1, parts) | {"lanes": lanes, "threads": threads}
    source = kernel_source("common/moments.cuh", "merge_moments", name, config)
    launch = Launch(name, source, ceil_div(_channels(problem), lanes), threads, threads * _record_bytes(problem))
    return replace(plan, launches=(*plan.launches, launch), workspace_bytes=_workspace_bytes(problem, parts))


def _channels(problem: Problem) -> int:
    return problem.shape(problem.kind.result)[-1] // problem.epilogue.pixels


def _record_bytes(problem: Problem) -> int:
    return 4 * ITEMSIZE[problem.sum_dtype]


def _workspace_bytes(problem: Problem, parts: int) -> int:
    return parts * problem.shape(problem.kind.result)[-1] * _record_bytes(problem)
