"""Keeps a fault in the fuser from stopping the user's program."""

import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import check_jaxpr


def first_sound(attempts: Sequence[Callable[[], Any]], jaxpr: Any, *, strict: bool) -> Any:
    """The first valid jaxpr that an attempt gives, or else the one that they all start from."""
    faults = []
    for attempt in attempts:
        try:
            check_jaxpr(rewritten := attempt())
        except Exception as fault:
            if strict or isinstance(fault, Warning):  # A filter has made an error of it.
                raise
            faults.append(fault)
        else:
            break
    else:
        rewritten = jaxpr
    if faults:
        outcome = "on lax" if rewritten is jaxpr else "unfused"
        warnings.warn(_report(faults[0], jaxpr.debug_info.func_src_info, outcome), RuntimeWarning, stacklevel=1)
    return rewritten


def _report(fault: Exception, place: str, outcome: str) -> str:
    frames = [each for each in traceback.extract_tb(fault.__traceback__) if "jaxconv" in Path(each.filename).parts]
    where = " > ".join(f"{Path(each.filename).name}:{each.lineno}" for each in frames[-3:])
    return (
        f"jaxconv: accelerate could not rewrite {place}, so that part runs {outcome}. Its values are right, but it may "
        f"be slower. This is a fault in jaxconv. Please report it with your model and this line: "
        f"{type(fault).__name__}: {str(fault).partition(chr(10))[0][:200]} ({where}; jax {jax.__version__}). "
        "With jaxconv.options(strict=True) you get the whole traceback."
    )
