"""Writes the result of each stage to the folder that JAXCONV_DUMP_DIR names, if it is set."""

import os
import re
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from jaxconv.fusion.jaxprs.equations import Program
from jaxconv.fusion.jaxprs.listing import listed

T = TypeVar("T")

_jaxprs = count()


def dumper(jaxpr: Any) -> Callable[[str, T], T]:
    """A function that takes a stage's name and its result, and returns the result. The files sort in their order."""
    if not (folder := os.environ.get("JAXCONV_DUMP_DIR")):
        return lambda _, result: result
    name, stages = re.sub(r"\W", "", jaxpr.debug_info.func_name)[:40], count()
    start = f"fuser-{os.getpid()}-{next(_jaxprs):03}-{name}"

    def dump(stage: str, result: T) -> T:
        Path(folder).mkdir(parents=True, exist_ok=True)
        text = listed(result) if isinstance(result, Program) else str(result)
        Path(folder, f"{start}-{next(stages)}-{stage}.txt").write_text(f"{text}\n")
        return result

    return dump
