"""Traces a user's function on arguments of any kind, for `explain` and `autotune`."""

import os
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

_FOLDERS = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(jax.__file__).parent}{os.sep}",
    sysconfig.get_path("stdlib"),
)
_LIBRARIES = re.compile("|".join([".*(site|dist)-packages", "<frozen", *map(re.escape, _FOLDERS)]))


def trace(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Arrays may be `jax.ShapeDtypeStruct`s, and other leaves are passed as they are. nnx modules are not changed."""
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
    leaves, tree = jax.tree.flatten((fn, args, kwargs))
    array_types = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, array_types)}

    def call(traced: dict[int, Any]) -> list[jax.Array]:
        fn, args, kwargs = jax.tree.unflatten(tree, [traced.get(index, leaf) for index, leaf in enumerate(leaves)])
        # A training step in nnx gives its results by changing its arguments.
        results = jax.tree.leaves((fn(*args, **kwargs), fn, args, kwargs))
        return [leaf for leaf in results if isinstance(leaf, jax.core.Tracer)]

    return jax.jit(call).trace(arrays)


def source_line(equation: JaxprEqn) -> str:
    """The innermost line that led to the equation and is neither ours nor an installed library's, if there is one."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    frame = next((each for each in frames if not _LIBRARIES.match(each.file_name)), None)
    return f"{Path(frame.file_name).name}:{frame.line_num}" if frame else ""
