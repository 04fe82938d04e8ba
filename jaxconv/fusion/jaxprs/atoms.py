"""Questions about one value of a jaxpr, which JAX calls an atom: a variable or a literal."""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

from jax.extend.core import Literal, Var


def type_of(atom: Any) -> Any:
    return atom.aval


def shape_of(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def dtype_name(atom: Any) -> str:
    """A token has no type, and so no name."""
    return _name(getattr(atom.aval, "dtype", ""))


_name = cache(str)  # NumPy takes microseconds for it.


def bytes_of(atom: Any) -> int:
    return atom.aval.size * atom.aval.dtype.itemsize


@lru_cache(maxsize=4096)
def has_views(shape: tuple[Any, ...]) -> bool:
    """Whether an array of this shape has elements, and a known number of them."""
    return all(isinstance(size, int) and size > 0 for size in shape)


def is_viewable(atom: Any) -> bool:
    return not isinstance(atom, Literal) and has_views(getattr(atom.aval, "shape", (0,)))


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
