"""What a wrapper like accelerate must not change. Each case runs bare and wrapped, with the fuser on."""

import gc
from contextlib import redirect_stdout
from functools import partial
from io import StringIO

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jit, lax, vmap
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.experimental import checkify, io_callback
from jax.sharding import AxisType

import jaxconv

X = np.float32(np.arange(48).reshape(4, 6, 2) / 20 - 1)
W = np.float32(np.arange(12).reshape(3, 2, 2) / 9 - 0.5)
conv = partial(lax.conv_general_dilated, window_strides=(1,), padding="SAME", dimension_numbers=("NWC", "WIO", "NWC"))


def layer(x, w):
    return jax.nn.relu(conv(x, w))


@jax.custom_vjp
def steep(y):
    return y


steep.defvjp(lambda y: (y, None), lambda _, cotangent: (7 * cotangent,))


def custom(x, w):
    return steep(layer(x, w))


def loss(function):
    return lambda w: function(X, w).sum()


def mesh(axis_type):
    return jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu"))


def ordered_effects(wrap):
    log = []

    def note(number, *values):
        io_callback(lambda *_: log.append(number), None, *values, ordered=True)

    def inner(x, w):
        note(1, x)
        note(2, y := layer(x, w))
        return y

    jit(lambda x, w: (note(0), wrap(inner)(x, w), note(3)))(X, W)
    jax.effects_barrier()
    return log


def unused_callback(wrap):
    log = []

    def inner(x, w):
        jax.debug.callback(lambda _: log.append(1), x)
        return layer(x, w)

    jit(lambda x, w: (wrap(inner)(x, w), 1)[1])(X, W)
    jax.effects_barrier()
    return log


def add_to(ref, x, w):
    ref[...] += layer(x, w)
    return ref[...]


def refs(wrap, around=jit):
    ref = jax.new_ref(jnp.zeros(X.shape))
    return around(lambda ref, x, w: wrap(add_to)(ref, x, w))(ref, X, W), ref[...]


def ref_gradient(wrap):
    def total(w):
        ref = jax.new_ref(jnp.zeros(X.shape))
        wrap(lambda ref, w: (add_to(ref, X, w), 1.0 * w)[1])(ref, w)
        return ref[...].sum()

    return jit(grad(total))(W)


def shard_mapped(wrap):
    inner = wrap(lambda x, w: lax.psum(layer(x, w).sum(), "d"))
    return jax.shard_map(inner, mesh=mesh(AxisType.Auto), in_specs=(jax.P("d"), jax.P()), out_specs=jax.P())


def explicit(wrap, transform=lambda function: function):
    with jax.set_mesh(mesh(AxisType.Explicit)):
        return jit(transform(wrap(lambda x, w: layer(x, w) * 2)))(jax.device_put(X, jax.P("d")), W)


def dead_code(wrap):
    both = wrap(lambda x, w, u: (conv(x, w), jnp.sin(conv(u, w))))
    return jit(lambda x, w: both(x, w, x + 1)[0]).lower(X, W).as_text().count("sine")


def donation(wrap):
    x = jnp.array(X) + 0
    return jit(wrap(layer), donate_argnums=0)(x, W), x.is_deleted()


def with_a_constant(wrap, use):
    """The wrapped function's second result does not depend on w, so its tangent must stay a symbolic zero."""
    return lambda w: (lambda y, c: y.sum() + use(c))(*wrap(lambda x, w: (layer(x, w), 0 * x.sum()))(jnp.array(X), w))


def saved_names(wrap):
    named = wrap(lambda x, w: checkpoint_name(conv(x, w), "n"))
    policy = jax.checkpoint_policies.save_only_these_names("n")
    with redirect_stdout(printed := StringIO()):
        print_saved_residuals(jax.checkpoint(lambda x, w: jnp.sin(named(x, w)), policy=policy), X, W)
    return len(printed.getvalue().splitlines())


def fails_a_check(function, **arguments):
    return jit(checkify.checkify(function, **arguments))(X, W)[0].get() is not None


def exported(function, x=X):
    return jax.export.export(jit(function), platforms=["cpu"])(x, W)


KEY = partial(jax.random.key, 0)
CASES = {
    "jit": lambda wrap: jit(wrap(layer))(X, W),
    "eager": lambda wrap: wrap(layer)(X, W),
    "grad_relu": lambda wrap: jit(grad(loss(wrap(layer))))(W),
    "grad_custom_vjp": lambda wrap: jit(grad(loss(wrap(custom))))(W),
    "grad_jit_custom_vjp": lambda wrap: grad(loss(jit(wrap(custom))))(W),
    "jvp": lambda wrap: jit(lambda: jax.jvp(wrap(layer), (X, W), (X, W)))(),
    "hessian": lambda wrap: jit(jax.hessian(lambda w: (wrap(layer)(X, w) ** 2).sum()))(W),
    "linear_transpose": lambda wrap: jit(jax.linear_transpose(lambda x: wrap(conv)(x, W), X))(X),
    "vmap": lambda wrap: jit(vmap(wrap(layer), (0, None)))(X[:, None], W),
    "vmap_unmapped_result": lambda wrap: jit(vmap(wrap(lambda x, w: (layer(x, w), 2 * w)), (0, None), (0, None)))(
        X[None], W
    ),
    "vmap_pmean": lambda wrap: jit(vmap(wrap(lambda x, w: lax.pmean(layer(x, w), "b")), (0, None), axis_name="b"))(
        X[:, None], W
    ),
    "scan_grad": lambda wrap: jit(
        grad(lambda w: lax.scan(lambda x, _: (wrap(custom)(x, w), None), X, length=2)[0].sum())
    )(W),
    "remat_grad": lambda wrap: jit(grad(loss(jax.checkpoint(wrap(custom)))))(W),
    "remat_names": saved_names,
    "ordered_effects": ordered_effects,
    "unused_callback": unused_callback,
    "refs": refs,
    "refs_eager": partial(refs, around=lambda function: function),
    "ref_gradient": ref_gradient,
    "inner_ref": lambda wrap: jit(wrap(lambda x, w: add_to(jax.new_ref(x), x, w)))(X, W),
    "keys": lambda wrap: jit(
        wrap(lambda key, x: (jax.random.key_data(jax.random.split(key)), conv(jax.random.normal(key, x.shape), W)))
    )(KEY(), X),
    "key_result": lambda wrap: jax.random.key_data(jit(wrap(jax.random.split))(KEY())),
    "shard_map": lambda wrap: jit(shard_mapped(wrap))(X, W),
    "shard_map_grad": lambda wrap: jit(grad(shard_mapped(wrap), 1))(X, W),
    "explicit": explicit,
    "explicit_vmap": partial(
        explicit, transform=lambda function: lambda x, w: vmap(function, (0, None))(x[:, None], w)
    ),
    "dead_code": dead_code,
    "donation": donation,
    "export": lambda wrap: exported(wrap(layer)).call(X, W),
    "export_symbolic": lambda wrap: exported(
        wrap(layer), jax.ShapeDtypeStruct(jax.export.symbolic_shape("b,6,2"), "float32")
    ).call(X, W),
    "export_vjp": lambda wrap: grad(loss(jax.export.deserialize(exported(wrap(custom)).serialize(vjp_order=1)).call))(
        W
    ),
    "zero_to_a_callback": lambda wrap: jit(
        grad(with_a_constant(wrap, lambda c: io_callback(lambda v: v, jax.ShapeDtypeStruct((), "float32"), c)))
    )(W),
    "zero_to_a_loop": lambda wrap: jit(
        grad(with_a_constant(wrap, lambda c: jnp.sqrt(c) + lax.while_loop(lambda v: v < 3, lambda v: v + 1, c)))
    )(W),
    "zero_to_a_root": lambda wrap: jit(lambda w: jax.jvp(with_a_constant(wrap, jnp.sqrt), (w,), (w,))[1])(W),
    "disable_jit": lambda wrap: jax.disable_jit()(lambda: wrap(layer)(X, W))(),
    "cg": lambda wrap: jit(
        grad(lambda w: jax.scipy.sparse.linalg.cg(lambda v: wrap(conv)(v, w) * 0.01 + v, X, maxiter=3)[0].sum())
    )(W),
    "checkify_nan": lambda wrap: fails_a_check(
        wrap(lambda x, w: jnp.log(conv(x, w) - 99)), errors=checkify.float_checks
    ),
    "checkify_check": lambda wrap: fails_a_check(wrap(lambda x, w: (checkify.check(x.sum() > 1e9, "no"), layer(x, w)))),
    "integer_result": lambda wrap: jit(
        grad(lambda w: wrap(lambda x, w: (layer(x, w).sum(), jnp.argmax(layer(x, w))))(X, w), has_aux=True)
    )(W),
}


@pytest.mark.parametrize("name", CASES)
def test_it_holds(name):
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = CASES[name](lambda function: function)
        with jaxconv.options(target="sm_90a"):
            got = CASES[name](jaxconv.accelerate)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-4, strict=True, equal_nan=False), got, wanted)


def test_pythons_collector_stays_on(monkeypatch):
    monkeypatch.setattr(gc, "disable", None)
    assert jaxconv.accelerate(layer)(X, W).shape == layer(X, W).shape
