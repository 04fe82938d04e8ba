"""Says where in the user's program an equation comes from, and how often it runs, for `explain`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import wraps
from threading import RLock
from types import FunctionType
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.extend.core import JaxprEqn

from jaxconv.api.tracing import source_line
from jaxconv.fusion.jaxprs.notes import MARK
from jaxconv.fusion.jaxprs.scopes import Scope
from jaxconv.internals import scope_names

_PATCHING = RLock()
# The path of the module that is running, and those of all that have been seen, by their identity.
_known = ContextVar[tuple[tuple[Any, ...], dict[int, tuple[Any, ...]]] | None]("known", default=None)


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
    """Calls `fn`, while each nnx module in its arguments opens a scope when it is called, as other libraries' do.

    nnx's transformations build each module anew, so it is their classes that change, for the time of the call.
    """
    if not (nnx := sys.modules.get("flax.nnx")):
        return fn(*args, **kwargs)
    leaves = jax.tree.leaves((getattr(fn, "__self__", fn), args, kwargs), lambda each: isinstance(each, nnx.Module))
    found = [pair for root in leaves if isinstance(root, nnx.Module) for pair in nnx.iter_modules(root)]
    with _PATCHING, ExitStack() as stack:
        for owner in {each for _, module in found for each in type(module).__mro__}:
            if isinstance(call := vars(owner).get("__call__"), FunctionType):
                stack.enter_context(mock.patch.object(owner, "__call__", _in_scope(call)))
        stack.callback(_known.reset, _known.set(((), {id(module): path for path, module in found})))
        return fn(*args, **kwargs)


def _in_scope(call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def scoped(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        nnx = sys.modules["flax.nnx"]
        if not (known := _known.get()) or not isinstance(module, nnx.Module):  # Another thread may be calling.
            return call(module, *args, **kwargs)
        outer, paths = known
        if id(module) not in paths:
            paths = paths | {id(each): (*outer, *path) for path, each in nnx.iter_modules(module)}
        with ExitStack() as stack:
            stack.callback(_known.reset, _known.set((path := paths[id(module)], paths)))
            if path:
                stack.enter_context(jax.named_scope(_Path("/".join(map(str, path)))))
            return call(module, *args, **kwargs)

    return scoped
