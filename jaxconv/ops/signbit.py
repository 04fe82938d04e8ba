"""`jnp.signbit` as one primitive. Its own equations work on integers, which no epilogue can."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxconv.ops.widths import keeps_widths

_SIGNBIT = Primitive("jaxconv_signbit")


def signbit(array: jax.Array) -> jax.Array:
    return _SIGNBIT.bind(array)


_run = keeps_widths(jnp.signbit)
_SIGNBIT.def_impl(_run)
_SIGNBIT.def_abstract_eval(lambda aval: aval.update(dtype=jnp.dtype(bool), weak_type=False))
ad.defjvp(_SIGNBIT, None)
batching.defvectorized(_SIGNBIT)
mlir.register_lowering(_SIGNBIT, mlir.lower_fun(_run, multiple_results=False))
