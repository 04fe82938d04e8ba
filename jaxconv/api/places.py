"""Says where in the user's program an equation comes from, and how often it runs, for `explain`."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jaxconv.api.tracing import source_line
from jaxconv.fusion.jaxprs.notes import MARK
from jaxconv.fusion.jaxprs.scopes import Scope
from jaxconv.internals import scope_names


class _Path(str):
    """The name of a scope that is the whole path of an nnx module."""


class Place(NamedTuple):
    """`times` counts the iterations of the scans around it. The body of any other loop counts once."""

    line: str = ""
    names: tuple[str, ...] = ()
    times: int = 1

    def of(self, equation: JaxprEqn) -> "Place":
        """That of an equation in this place's body, and so that of the equation's own bodies."""
        own = (name for name in scope_names(equation.source_info.name_stack) if not isinstance(name, Scope))
        names = (*self.names, *(name for name in own if not name.startswith(MARK)))
        length = equation.params["length"] if equation.primitive.name == "scan" else 1
        return Place(source_line(equation) or self.line, names, self.times * (length if isinstance(length, int) else 1))

    @property
    def source(self) -> str:
        paths = [name for name in self.names if isinstance(name, _Path)]
        return f"{self.line} {paths[-1] if paths else '/'.join(self.names)}".strip()


def naming_modules(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fn` on copies of nnx modules, and first makes each open a scope, as other libraries' modules do."""
    if nnx := sys.modules.get("flax.nnx"):
        for root in jax.tree.leaves((fn, args, kwargs), lambda each: isinstance(each, nnx.Module)):
            for path, module in nnx.iter_modules(root) if isinstance(root, nnx.Module) else ():
                if path and callable(module):
                    object.__setattr__(module, "__class__", _named(module.__class__, "/".join(map(str, path))))
    return fn(*args, **kwargs)


@cache
def _named(base: type, path: str) -> type:
    """The name is in the class, because nnx's transformations build each module anew."""

    @wraps(base.__call__)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(_Path(path)):
            return base.__call__(*args, **kwargs)

    return type(base)(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})
