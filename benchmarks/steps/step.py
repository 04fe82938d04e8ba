"""A step of the benchmark, and values for its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Step(NamedTuple):
    """`function(parameters, *inputs)`, with the values or the shapes of those.

    If it `donates` its parameters, they are its whole state, and the next state is among its results.
    """

    function: Callable[..., Any]
    parameters: Any
    inputs: list[Any]
    donates: bool = False

    def arguments(self) -> list[Any]:
        """They are drawn on the host, so nothing is compiled for them."""
        random = np.random.default_rng(0)

        def drawn(like: Any, scale: float = 1) -> np.ndarray:
            if not isinstance(like, jax.ShapeDtypeStruct):
                return like
            values = random.standard_normal(min(like.size, 999_983), np.float32) * scale
            return np.resize(values.astype(like.dtype), like.shape)

        def parameter(path: Any, like: Any) -> np.ndarray:
            names = [jax.tree_util.keystr((each,), simple=True) for each in path]
            name = "" if "optimizer" in names else names[-1]
            if not isinstance(like, jax.ShapeDtypeStruct):
                return like
            if name == "kernel" or (name == "weight" and like.ndim > 1):
                return drawn(like, (like.size / like.shape[-(name == "kernel")]) ** -0.5)
            return np.full(like.shape, name in ("scale", "weight", "var"), like.dtype)

        return jax.device_put([jax.tree.map_with_path(parameter, self.parameters), *map(drawn, self.inputs)])
