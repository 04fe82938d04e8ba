"""Data on which a careless rewrite shows, and a judge of each result against float64."""

import jax
import jax.numpy as jnp
import numpy as np

DRAWS = 7


def data(program, parameter_type):
    """Several draws of each kind, since one run's error can be small by luck."""
    normal, limits = np.random.default_rng(program.seed).standard_normal, jnp.finfo(program.dtype)
    kinds = {
        "plain": lambda x: x,
        "a large mean": lambda x: 5 + 0.1 * x,
        "squares near the limit": lambda x: x * float(limits.max) ** 0.5 / 16,
        "values near the limit": lambda x: x * float(limits.max) / 64,
        "small values": lambda x: x * float(limits.tiny) ** 0.25,
        "zeros": lambda x: x * (np.arange(x.size).reshape(x.shape) > 0.6 * x.size),
    }
    for kind, changed in kinds.items():
        draws = ((normal(program.count), changed(normal(program.shape))) for _ in range(DRAWS))
        yield kind, [(parameters.astype(parameter_type), x.astype(program.dtype)) for parameters, x in draws]


def judge(kind, ours, on_lax, exact):
    """In most draws, each result is finite where lax's is, and its error is at most 4 times lax's.

    A value that lies within rounding of a kink or of the type's limit may fall to either side, hence "most".
    """
    by_result = (zip(*map(jax.tree.leaves, side), strict=True) for side in (ours, on_lax, exact))
    for index, sides in enumerate(zip(*by_result, strict=True)):
        unit = float(jnp.finfo(sides[1][0].dtype).eps)
        assert [(each.shape, each.dtype) for each in sides[0]] == [(each.shape, each.dtype) for each in sides[1]]
        ratios = [_ratio(*map(np.float64, draw), unit) for draw in zip(*sides, strict=True)]
        assert np.median(ratios) <= 4, f"with {kind}, result {index} has {np.round(ratios, 1)} times lax's error"


def _ratio(ours, on_lax, exact, unit):
    is_judged = np.isfinite(on_lax) & np.isfinite(exact)
    ours, on_lax, exact = (np.asarray(each)[is_judged] for each in (ours, on_lax, exact))
    if not np.isfinite(ours).all():
        return np.inf
    allowed = np.linalg.norm(on_lax - exact) + unit / 4 * np.linalg.norm(exact)
    return error / allowed if (error := np.linalg.norm(ours - exact)) and allowed else float(error > 0)
