"""Seeded random programs of convolutions, pointwise work, views and sums, written as users write them."""

import random
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuser.stores import STORES


@jax.custom_jvp
def damped(x):
    """Its derivative is not that of its value."""
    return jnp.tanh(x)


damped.defjvp(lambda primals, tangents: (damped(*primals), 0.3 * tangents[0]))

ACTIVATIONS = [
    *(jax.nn.relu, jax.nn.relu6, jax.nn.silu, jax.nn.gelu, jax.nn.elu, jax.nn.softplus, jax.nn.leaky_relu),
    *(jax.nn.hard_swish, jax.nn.mish, jax.nn.celu),
    *(jnp.tanh, jnp.abs, jnp.sin, jnp.negative, jax.nn.sigmoid, damped),
    partial(jax.nn.gelu, approximate=False),
    lambda x: jnp.maximum(x, 0),
    lambda x: jnp.clip(x, -0.5, 0.8),
    lambda x: jnp.where(x > 0.1, x, 0.2 * x),
    lambda x: x + jnp.sin(x) ** 2,
    lambda x: x * lax.rsqrt(1 + x * x),
    lambda x: jnp.log1p(jnp.square(x)) / 3,
    lambda x: x * ((x > -1) & ~(x > 1)),
    lambda x: x + lax.stop_gradient(jnp.cos(x) - x),
    lambda x: x + jnp.arctan(x),
]


class Program:
    """Calling it draws the same operations each time. Parameters are cut from one vector as they are needed."""

    def __init__(self, seed, dtype="float64", between=True):
        """The parameters may be wider than `dtype`. Each is then cast where it is used."""
        chance = random.Random(seed)
        self.seed, self.dtype = seed, jnp.dtype(dtype)
        self.rank, self.is_last = chance.choice([1, 2, 2, 3]), chance.random() < 0.6
        sizes = [chance.choice([[5, 8, 12], [3, 4, 6], [2, 3, 4]][self.rank - 1]) for _ in range(self.rank)]
        self.channels = chance.choice([2, 4, 6, 8])
        batch = chance.choice([1, 2, 3, 4])
        self.shape = (batch, *sizes, self.channels) if self.is_last else (batch, self.channels, *sizes)
        self.channel_axis = self.rank + 1 if self.is_last else 1
        self.pixel_axes = tuple(axis for axis in range(1, self.rank + 2) if axis != self.channel_axis)
        self.count, self.operations = 0, OPERATIONS | (BETWEEN if between and seed >= 10_000 else {})
        self.operations |= STORES if between and seed >= 20_000 else {}
        jax.eval_shape(self, None, jax.ShapeDtypeStruct(self.shape, self.dtype))

    def arguments(self):
        normal = np.random.default_rng(self.seed).standard_normal
        return normal(self.count).astype(self.dtype), normal(self.shape).astype(self.dtype)

    def __call__(self, parameters, x):
        """A loss, and some of the values on the way."""
        self.chance, self.parameters, self.used = random.Random(~self.seed), parameters, 0
        self.values = [x, self.convolution(x)]
        for _ in range(self.chance.randint(3, 11)):
            (operation,) = self.chance.choices([*self.operations], self.operations.values())
            source = self.values[-1] if self.chance.random() < 0.8 else self.chance.choice(self.values)
            self.values.append(operation(self, source))
        self.count = max(self.count, self.used)
        shown = [self.values[-1], *self.chance.sample(self.values, self.chance.randint(0, 2))]
        terms = (*shown, jnp.tanh(self.values[1]))  # With the last, some pass has work next to it that is used.
        loss = sum(jnp.mean(each * self.parameter(each.shape[-1:]) + jnp.square(each)) for each in terms)
        self.count = max(self.count, self.used)
        return loss, shown[self.chance.randint(0, 1) :]

    def parameter(self, shape, scale=1):
        start, self.used = self.used, self.used + prod(shape)
        if self.parameters is None:
            return jnp.zeros(shape, self.dtype)
        own = self.parameters[start : self.used].reshape(shape)
        return (own if scale == 1 else own * scale).astype(self.dtype)

    def along(self, x, axes):
        return self.parameter([size if axis in axes else 1 for axis, size in enumerate(x.shape)])

    def some_axes(self, x):
        usual = [(0, *self.pixel_axes), self.pixel_axes, tuple(range(1, x.ndim)), (self.channel_axis,)]
        return self.chance.choice([*usual, *usual[:2], tuple(self.chance.sample(range(x.ndim), 2))])

    def other(self, x):
        return self.chance.choice([each for each in self.values if each.shape == x.shape] or [x])

    def convolution(self, x, padding="SAME", spread=None, changed=None):
        """`changed` is a function of the filter, which then has one group."""
        chance, channels = self.chance, x.shape[self.channel_axis]
        groups = chance.choice([1, 1, 1, 2, channels]) if channels == self.channels and not changed else 1
        taps = [min(chance.choice([1, 2, 3, 3]), x.shape[axis]) for axis in self.pixel_axes]
        w = self.parameter((*taps, channels // groups, self.channels), (prod(taps) * channels / groups) ** -0.5)
        w = changed(w) if changed else w
        stride, spread = (1, spread) if spread else chance.choice([(1, 1)] * 5 + [(2, 1), (1, 2)] * (x.size < 1500))
        dilation = chance.choice([1, 1, 1, 2]) if padding == "SAME" else 1
        if spread > 1:
            padding = [(dilation * (each - 1), 1) for each in taps]
        image = (0, self.channel_axis, *self.pixel_axes)
        numbers = lax.ConvDimensionNumbers(image, (self.rank + 1, self.rank, *range(self.rank)), image)
        steps = [(each,) * self.rank for each in (stride, spread, dilation)]
        return lax.conv_general_dilated(x, w, steps[0], padding, *steps[1:], numbers, groups)

    def activation(self, x):
        return self.chance.choice(ACTIVATIONS)(x)

    def affine(self, x):
        axes = [(self.channel_axis,)] * 3 + [(0, self.channel_axis), (), (0,), self.pixel_axes, range(1, x.ndim)]
        return self.chance.choice([jnp.add, jnp.multiply, jnp.subtract])(x, self.along(x, self.chance.choice(axes)))

    def joined(self, x):
        return self.chance.choice([jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.maximum])(x, self.other(x))

    def norm(self, x):
        shape, axes, at = x.shape, self.some_axes(x), self.channel_axis
        if self.chance.random() < 0.3 and shape[at] % 2 == 0:
            x = x.reshape(*shape[:at], 2, -1, *shape[at + 1 :])
            axes = tuple(axis for axis in range(1, x.ndim) if axis != at)
        mean = x.mean(axes, keepdims=True)
        variance = self.chance.choice(
            [
                lambda: x.var(axes, keepdims=True),
                lambda: jnp.maximum(jnp.square(x).mean(axes, keepdims=True) - jnp.square(mean), 0),
                lambda: (((x - mean) / 2) ** 2).mean(axes, keepdims=True),
                lambda: jnp.expand_dims((x * x).sum(axes[:1], keepdims=True).mean(axes), axes),
            ]
        )()
        y = ((x - mean) / jnp.sqrt(variance + 0.1)).reshape(shape)
        return y * self.along(y, (at,)) + self.along(y, (at,))

    def gated(self, x):
        """Two branches, each of which waits for a sum over the other."""
        a, b, axes = x, self.convolution(x), self.some_axes(x)
        if a.shape != b.shape:
            return b * jax.nn.sigmoid(self.convolution(b.mean(self.pixel_axes, keepdims=True)).mean())
        return a * jnp.tanh(b.mean(axes, keepdims=True)) + b * a.mean(axes, keepdims=True)

    def excited(self, x):
        y = self.activation(self.norm(self.convolution(x)))
        gate = jax.nn.sigmoid(self.convolution(y.mean(self.pixel_axes, keepdims=True)))
        return self.convolution(y * gate.mean(self.pixel_axes, keepdims=True))

    def viewed(self, x):
        order = self.chance.sample(range(x.ndim), x.ndim)
        return self.chance.choice(
            [
                lambda: self.activation(self.affine(x.transpose(order))).transpose(np.argsort(order)),
                lambda: self.affine(x.reshape(x.shape[::-1])).reshape(x.shape),
                lambda: x + x.transpose(order).reshape(x.shape),
                lambda: x * jnp.flip(x, order[0]),
                lambda: (x.reshape(-1, x.shape[-1]) * self.parameter(x.shape[-1:])).reshape(x.shape),
            ]
        )()

    def extreme(self, x):
        axes = self.some_axes(x)
        return self.chance.choice(
            [lambda: x - jax.nn.silu(x).max(axes, keepdims=True), lambda: x * jax.nn.softmax(x, axes)]
        )()

    def pooled(self, x):
        size, stride = self.chance.choice([(2, 2), (3, 2), (3, 1), (2, 3)])
        window, strides = ([n if axis in self.pixel_axes else 1 for axis in range(x.ndim)] for n in (size, stride))
        return lax.reduce_window(self.activation(x), -jnp.inf, lax.max, window, strides, "SAME")

    def upsampled(self, x):
        factors = {axis: self.chance.choice([1, 2, 2, 3]) if x.size < 500 else 1 for axis in self.pixel_axes}
        if self.chance.random() < 0.5:
            x = jax.image.resize(x, [size * factors.get(axis, 1) for axis, size in enumerate(x.shape)], "nearest")
        else:
            for axis, factor in factors.items():
                x = jnp.repeat(x, factor, axis)
        x = self.with_padding(x) if self.chance.random() < 0.4 else x
        changed = self.chance.choice([None, None, lambda w: w - jnp.flip(w, range(self.rank))])  # It ignores a mean.
        return self.convolution(x, self.chance.choice(["SAME", "SAME", "VALID"]), changed=changed)

    def copied(self, x):
        """The copy changes nothing."""
        axis = self.chance.choice([*self.pixel_axes, self.channel_axis])
        size = x.shape[axis]
        return self.chance.choice(
            [
                lambda: jnp.pad(x, 0),
                lambda: lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * x.ndim),
                lambda: jnp.concatenate(jnp.split(x, [size // 2], axis), axis),
                lambda: jnp.repeat(x, 1, axis),
                lambda: x.take(jnp.arange(size), axis, mode="clip"),
                lambda: lax.slice_in_dim(jnp.concatenate([x, x], axis), 0, size, axis=axis),
                lambda: jnp.flip(jnp.flip(x, axis), axis),
                lambda: jnp.copy(x),
            ]
        )()

    def transposed(self, x):
        y = self.convolution(x, spread=2 if x.size < 1500 else 1)
        return self.chance.choice([self.convolution, self.convolution, self.padded])(self.copied(y))

    def difference(self, x):
        """The layer takes the difference of two pieces that are nearly the same."""
        half = x.shape[self.channel_axis]
        pair = jnp.concatenate([x, x + 0.03 * jnp.sin(x)], self.channel_axis)
        return self.convolution(pair, changed=lambda w: jnp.concatenate([w[..., :half, :], -w[..., :half, :]], -2))

    def masked(self, x):
        """The first example is all padding, so its mean is 0 / 0."""
        y = self.convolution(x)
        mask = lax.broadcasted_iota("int32", y.shape, 0) > 0
        total = lambda a: jnp.where(mask, a, 0).sum(self.pixel_axes, keepdims=True)  # noqa: E731
        mean = lax.stop_gradient(total(y)) / mask.sum(self.pixel_axes, keepdims=True).astype(y.dtype)
        return y + total(y + lax.stop_gradient(self.convolution(mean).mean(self.pixel_axes, keepdims=True))) / y.size

    def guarded(self, x):
        y = self.affine(self.convolution(x))
        return y + lax.stop_gradient(jnp.where(abs(y) <= 1, jnp.sqrt(1 - y * y), 0))

    def rescaled(self, x):
        """The terms of the sum are at most 1, however large the values are."""
        y = self.convolution(x)
        return y + (y / lax.stop_gradient(abs(y).max() + 1e-4)).mean(self.some_axes(y), keepdims=True)

    def with_padding(self, x):
        most = self.chance.choice([1, 2, 2, 5])
        widths = [[self.chance.randint(0, most) * (axis in self.pixel_axes) for _ in "ab"] for axis in range(x.ndim)]
        mode = self.chance.choice(["constant", "wrap", "reflect", "symmetric", "edge"])
        return jnp.pad(x, widths, mode) if x.size < 1500 else x

    def padded(self, x):
        return self.convolution(self.with_padding(x), self.chance.choice(["VALID", "SAME"]))

    def split(self, x):
        at, chance = self.channel_axis, self.chance
        x = chance.choice([lambda x: x, self.convolution, lambda x: self.activation(self.norm(self.convolution(x)))])(x)
        if (half := x.shape[at] // 2) == 0:
            return x
        sliced = [lax.slice_in_dim(x, *ends, axis=at) for ends in ((0, half), (half, None))]
        first, second = sliced if chance.random() < 0.4 else jnp.split(x, [half], at)
        endings = [
            lambda: second,
            lambda: jnp.tanh(first) * jax.nn.sigmoid(lax.slice_in_dim(second, 0, half, axis=at)),
            lambda: jnp.concatenate([self.activation(second), first], at),
        ]
        return self.convolution(chance.choice(endings)())

    def between(self, x):
        """Only passes read the normalised value and the norm's cotangent."""
        y = self.norm(self.convolution(x))
        y = self.activation(self.joined(y) if self.chance.random() < 0.3 else y)
        return self.chance.choice([self.convolution, self.convolution, self.upsampled, self.padded])(y)

    def concatenated(self, x):
        x = jnp.concatenate([x, self.other(x), self.other(x)][: self.chance.randint(2, 3)], self.channel_axis)
        x = self.activation(self.norm(x)) if self.chance.random() < 0.5 else x
        return self.convolution(self.with_padding(x) if self.chance.random() < 0.3 else x)

    def nested(self, x):
        values, self.values = self.values, [x]
        y = jax.checkpoint(lambda x: self.activation(self.norm(self.convolution(x))))(x)
        scales, self.values = self.parameter((2,)), values
        return lax.scan(lambda y, scale: (jnp.tanh(y * scale), None), y, scales)[0] if self.seed % 2 else y

    def dense(self, x):
        """Two layers, the first to some other number of channels."""
        for features in (self.chance.choice([1, 3, 8, 16]), self.channels):
            at, channels = self.channel_axis, x.shape[self.channel_axis]
            w, last = self.parameter((channels, features), channels**-0.5), jnp.moveaxis(x, at, -1)
            y = self.chance.choice(
                [
                    lambda x, w: x @ w,
                    lambda x, w: jnp.einsum("fc,...c->...f", w.T, x),
                    lambda x, w: (x.reshape(-1, len(w)) @ w).reshape(*x.shape[:-1], -1),
                    lambda x, w: (x.reshape(len(x), -1, len(w)) @ w).reshape(*x.shape[:-1], -1),
                    lambda x, w: jax.vmap(jnp.matmul, (None, 0))(w.T, x.reshape(-1, len(w))).reshape(*x.shape[:-1], -1),
                ]
            )(last, w)
            x = jnp.moveaxis(y, -1, at)
            x = self.activation(x + self.along(x, (at,))) if self.chance.random() < 0.6 else x
        return x

    def over_channels(self, x):
        at, wide = self.channel_axis, x.astype(jnp.promote_types(x.dtype, self.chance.choice([x.dtype, "float32"])))
        mean, square = wide.mean(at, keepdims=True), jnp.square(wide).mean(at, keepdims=True)
        y = self.chance.choice(
            [
                lambda: (wide - mean) * (lax.rsqrt(jnp.maximum(square - mean**2, 0) + 0.1) * self.along(x, (at,))),
                lambda: (wide - mean) / jnp.sqrt(wide.var(at, keepdims=True) + 0.1) + self.along(x, (at,)),
                lambda: wide * lax.rsqrt(square + 0.1),
                lambda: wide / (jnp.linalg.norm(wide + 0.01, axis=at, keepdims=True) + 0.1) + square.mean(),
                lambda: wide * jnp.tanh(jnp.flip(mean, self.pixel_axes[0])) + mean.reshape(mean.shape[::-1]).T,
            ]
        )().astype(x.dtype)
        return self.chance.choice([self.convolution, self.dense, self.activation])(y)

    def averaged(self, x):
        size, stride = self.chance.choice([(2, 2), (3, 2), (3, 1), (2, 3), (5, 1)])
        window, strides = ([n if axis in self.pixel_axes else 1 for axis in range(x.ndim)] for n in (size, stride))
        is_small = min(x.shape[axis] for axis in self.pixel_axes) < size
        padding = "SAME" if is_small else self.chance.choice(["SAME", "VALID", [(n - 1, 0) for n in window]])
        wide = x.astype(jnp.promote_types(x.dtype, self.chance.choice([x.dtype, "float32"])))
        return (lax.reduce_window(wide, 0.0, lax.add, window, strides, padding) / prod(window)).astype(x.dtype)

    def resized(self, x):
        factors = {axis: self.chance.choice([1, 2, 2, 3, 4, 0.5]) if x.size < 500 else 0.5 for axis in self.pixel_axes}
        shape = [max(1, int(size * factors.get(axis, 1))) for axis, size in enumerate(x.shape)]
        return jax.image.resize(x, shape, self.chance.choice(["linear", "linear", "linear", "cubic"]))

    def branches(self, x):
        """As in Inception: one branch pools the channels that the others read."""
        x = jnp.concatenate([self.activation(x), self.other(x)], self.channel_axis)
        pooled = self.chance.choice([self.averaged, self.pooled])(x)
        return self.convolution(pooled) + self.convolution(x).mean()

    def reshaped_pool(self, x):
        """The windows are axes of a reshape."""
        x = self.convolution(x, spread=1 if x.size > 300 else 2)
        shape, windows = [], []
        for axis, size in enumerate(x.shape):
            is_pooled = axis in self.pixel_axes and size % 2 == 0
            shape += [size // 2, 2] if is_pooled else [size]
            windows += [len(shape) - 1] * is_pooled
        return self.chance.choice([jnp.max, jnp.mean])(x.reshape(shape), tuple(windows))

    def grown(self, x):
        """As in DenseNet: each layer normalises all that came before it."""
        for _ in range(self.chance.randint(2, 3)):
            new = self.convolution(self.activation(self.norm(x)), changed=lambda w: w)
            is_alike = all(new.shape[axis] == x.shape[axis] for axis in self.pixel_axes)
            x = jnp.concatenate([x, new], self.channel_axis) if is_alike else new
        return self.convolution(self.activation(self.norm(x)))

    def cached(self, x):
        """Earlier values stand ahead of the new ones along an axis, and the last of all are kept."""
        axis, y = self.chance.choice([*self.pixel_axes, self.channel_axis]), self.convolution(x)
        rms = y * lax.rsqrt((y * y).mean(self.channel_axis, keepdims=True) + 0.1)
        earlier = lax.slice_in_dim(self.along(y, range(y.ndim)), 0, 1, axis=axis)
        both = jnp.concatenate([earlier, self.activation(self.chance.choice([self.norm(y), rms]))], axis)
        return self.convolution(both) + lax.slice_in_dim(both, -2, None, axis=axis).mean()

    def widely_upsampled(self, x):
        wide = x.astype(jnp.promote_types(x.dtype, "float32"))
        shape = [size * (1 + (axis in self.pixel_axes and x.size < 500)) for axis, size in enumerate(x.shape)]
        return self.convolution(jax.image.resize(wide, shape, "nearest").astype(x.dtype))


# Only seeds from 10,000 on have these, and those from 20,000 on also the operations of stores.py.
BETWEEN = {
    Program.dense: 10,
    Program.over_channels: 10,
    Program.averaged: 6,
    Program.resized: 6,
    Program.branches: 5,
    Program.reshaped_pool: 4,
    Program.grown: 3,
    Program.cached: 4,
    Program.widely_upsampled: 2,
}
OPERATIONS = {
    Program.convolution: 8,
    Program.activation: 7,
    Program.affine: 4,
    Program.joined: 4,
    Program.norm: 5,
    Program.gated: 1.5,
    Program.excited: 1,
    Program.viewed: 2,
    Program.extreme: 1,
    Program.pooled: 1,
    Program.upsampled: 1,
    Program.padded: 1.5,
    Program.split: 1.5,
    Program.between: 2,
    Program.concatenated: 2,
    Program.nested: 0.7,
    Program.copied: 1,
    Program.transposed: 2,
    Program.difference: 1,
    Program.masked: 0.7,
    Program.guarded: 0.7,
    Program.rescaled: 1,
}


def _gradient(function):
    return jax.value_and_grad(function, (0, 1), has_aux=True)


def _per_example(function):
    return lambda parameters, x: jax.vmap(function, (None, 0))(parameters, jnp.stack([x, jnp.flip(x)]))


def _ensemble(function):
    return lambda parameters, x: jax.vmap(function, (0, None))(jnp.stack([parameters, jnp.flip(parameters)]), x)


def _summed(function):
    return lambda *arguments: ((results := function(*arguments))[0].sum(), results[1])


def _pushed(function):
    return lambda *primals: jax.jvp(function, primals, tuple(map(jnp.cos, primals)))


# Each takes a program and the wrapper, and places the wrapper among transformations.
FORMS = {
    "step": lambda program, wrap: wrap(_gradient(program)),
    "inference": lambda program, wrap: wrap(program),
    "per_example": lambda program, wrap: wrap(_per_example(_gradient(program))),
    "ensemble": lambda program, wrap: wrap(_ensemble(_gradient(program))),
    "jvp": lambda program, wrap: wrap(_pushed(program)),
    "grad_outside": lambda program, wrap: _gradient(wrap(program)),
    "vmap_outside": lambda program, wrap: _per_example(wrap(_gradient(program))),
    "ensemble_outside": lambda program, wrap: _ensemble(wrap(program)),
    "grad_of_vmap_outside": lambda program, wrap: _gradient(_summed(_per_example(jax.jit(wrap(program))))),
    "jvp_outside": lambda program, wrap: _pushed(wrap(_gradient(program))),
}


def form_of(seed):
    return random.Random(seed * 7).choices([*FORMS], [10, 2, 2, 1, 1, 2, 1, 1, 1, 1])[0]
