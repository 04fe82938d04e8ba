"""Resizing by whole factors is a depthwise convolution, strided or transposed, whose edges are scaled.

`jax.image.resize` writes it as a product with a constant matrix for each axis, and so does its gradient.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxconv.costs import Costs
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import IrregularError
from jaxconv.fusion.jaxprs.atoms import bytes_of, shape_of, type_of
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.fusion.jaxprs.splicing import typed_like
from jaxconv.fusion.read.images import Images, Product
from jaxconv.fusion.read.likeness import EXACT, Likeness, Offer, convolution_of
from jaxconv.ops.convolution import Options
from jaxconv.ops.widths import wide
from jaxconv.problem import Axis, Pass

_XLA_KERNELS = 2  # For each product, as XLA transposes the image for it.


class _Band(NamedTuple):
    """A matrix as a pass along an `axis`, with these `taps`. Each pixel of its operand or its result has a scale."""

    axis: Axis
    taps: tuple[float, ...]
    scales: tuple[float, ...]
    enlarges: bool
    scales_operand: bool


def resizing_offers(equation: JaxprEqn, images: Images, options: Options, costs: Costs) -> Iterator[Offer]:
    """The last of several such products offers one pass for them all."""
    if not (last := _with_constant(equation, images)) or _leads_to_product(equation.outvars[0], images):
        return
    chain, source = [equation], last.image
    while (maker := images.makers.get(source)) and _leads_to_product(source, images):
        if not ((product := _with_constant(maker, images)) or frames.renaming(maker)):
            break
        chain, source = [maker, *chain], product.image if product else maker.invars[0]
    if not (first := images.get(source)):
        return
    image, bands, xla_us = first, dict[int, _Band](), 0.0
    for each in chain:
        if step := frames.renaming(each):
            image = image._replace(frame=step.forth(image.frame))
            continue
        product = _with_constant(each, images)
        assert product
        place, matrix = image.whole(product.axis), images.constants.of(product.matrix)
        if place in (0, image.channel_axis, *bands) or matrix is None:
            raise IrregularError
        bands[place] = _band_of(matrix.T if product.inner else matrix)
        image = image.resized(shape_of(each.outvars[0]), product.order)
        xla_us += _XLA_KERNELS * costs.xla_us(bytes_of(product.image), bytes_of(each.outvars[0]))
    types = {type_of(value).dtype for each in chain for value in (*each.invars, *each.outvars)}
    if len({each[-2:] for each in bands.values()}) == len(types) == 1:
        *sizes, channels = first.frame.base_shape
        axes = [bands[at].axis if at in bands else Axis(size, 1) for at, size in enumerate(sizes)][1:]
        kind = Pass.BACKWARD_DATA if bands[place].enlarges else Pass.FORWARD
        convolution = convolution_of(first.convolution, axes, channels, EXACT, options)
        found = Likeness(kind, convolution, (first.frame, image.frame), type_of(equation.outvars[0]))
        yield Offer(found, _resized, (found, tuple(bands.items())), [source], equation.outvars[0], xla_us)


def _with_constant(equation: JaxprEqn, images: Images) -> Product | None:
    readings = Product.readings(equation) if name_of(equation) == "dot_general" else ()
    return next((each for each in readings if images.constants.of(each.matrix) is not None), None)


def _leads_to_product(value: Var, images: Images) -> bool:
    """Whether all that reads it is a product with a constant, after any renamings."""
    reader, *others = images.readers[value] or [None]
    if others or not reader:
        return False
    if frames.renaming(reader):
        return _leads_to_product(reader.outvars[0], images)
    return bool(_with_constant(reader, images))


def _band_of(matrix: np.ndarray) -> _Band:
    """From operand to result. The band may differ from it by the roundings with which the program computed it."""
    enlarges = matrix.shape[1] > matrix.shape[0]
    weights = (matrix if enlarges else matrix.T).astype(np.float64)
    (small, large), middle = weights.shape, weights[len(weights) // 2]
    error = (jnp.finfo(matrix.dtype).eps + 2 * large * jnp.finfo(wide(matrix.dtype)).eps) * abs(middle).max()
    if large % small or large == small or not len(places := np.flatnonzero(abs(middle) > error)):
        raise IrregularError
    stride, taps = large // small, middle[places[0] : places[-1] + 1]
    low = small // 2 * stride - int(places[0])
    at = np.arange(large) - stride * np.arange(small)[:, None] + low
    band = np.where((at >= 0) & (at < len(taps)), taps[at % len(taps)], 0)
    for summed in (0, 1):
        with np.errstate(all="ignore"):
            scales = weights.sum(summed, keepdims=True) / band.sum(summed, keepdims=True)
            scales = np.where(abs(scales - 1) * abs(taps).max() <= error, 1, scales)
            if np.all((scales > 0.25) & (scales < 4)) and np.all(abs(band * scales - weights) <= error * scales):
                axis = Axis(large, len(taps), stride, low=low).giving(small)
                return _Band(axis, (*taps.tolist(),), (*scales.ravel().tolist(),), enlarges, enlarges == bool(summed))
    raise IrregularError


def _resized(settings: tuple[Likeness, tuple[tuple[int, _Band], ...]], image: jax.Array) -> jax.Array:
    """A scaled operand must not overflow, so powers of two move from its scales to the taps.

    It is rounded to bfloat16 only in the place of the result of a product, and only if the taps need no such place.
    """
    likeness, bands = settings
    x, dtype, scales_operand = likeness.entered(image), wide(image.dtype), bands[0][1].scales_operand
    shifts = [2.0 ** np.ceil(np.log2(max(band.scales))) if scales_operand else 1 for _, band in bands]

    def outer(vectors: Iterator[np.ndarray], first: int) -> jax.Array:
        pairs = zip(vectors, bands, strict=True)
        return reduce(lax.mul, (_along(vector, at + first, x.ndim, dtype) for vector, (at, _) in pairs))

    scales = outer((np.divide(band.scales, shift) for (_, band), shift in zip(bands, shifts, strict=True)), 0)
    taps = outer((np.multiply(band.taps, shift) for (_, band), shift in zip(bands, shifts, strict=True)), -1)
    if scales_operand:
        products = reduce(np.multiply.outer, (np.array(band.taps) for _, band in bands))
        is_narrow = x.dtype == "bfloat16" and len(bands) > 1 and np.array_equal(products.astype(x.dtype), products)
        x = (x.astype(dtype) * scales).astype(x.dtype if is_narrow else dtype)
    w = jnp.broadcast_to(taps.astype(x.dtype), likeness.operands(x.dtype)[1].shape)
    result = likeness.bound(x, w) if scales_operand else likeness.bound(x, w, dtype) * scales
    return typed_like(likeness.left(result), likeness.out)


def _along(vector: np.ndarray, axis: int, ndim: int, dtype: np.dtype) -> jax.Array:
    """It is made of literals, since the jaxpr in which it will stand cannot get further constants."""
    runs = [lax.full([len([*run])], number, dtype) for number, run in groupby(vector.tolist())]
    return lax.reshape(lax.concatenate(runs, 0), [len(vector) if at == axis else 1 for at in range(ndim)])
