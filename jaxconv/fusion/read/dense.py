"""A dense layer on an image is a 1x1 convolution, and so are its two gradients."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxconv.costs import Costs
from jaxconv.fusion.indexing.views import Factor, IrregularError
from jaxconv.fusion.jaxprs.atoms import bytes_of, shape_of, type_of
from jaxconv.fusion.jaxprs.pointwise import is_pointwise
from jaxconv.fusion.jaxprs.splicing import typed_like
from jaxconv.fusion.read.images import Image, Images, Product
from jaxconv.fusion.read.likeness import Likeness, Offer, convolution_of
from jaxconv.ops.call import honoured
from jaxconv.ops.convolution import Options
from jaxconv.problem import Axis, Pass


def dense_offers(equation: JaxprEqn, images: Images, options: Options, costs: Costs) -> Iterator[Offer]:
    """It keeps the product's precision. A named algorithm stays with XLA."""
    precision, (result,) = equation.params["precision"], equation.outvars
    if not (precision is None or isinstance(precision, tuple)):
        return

    def likeness(kind: Pass, first: Image, second: Image) -> Likeness:
        axes = [Axis(size, 1) for size in first.frame.base_shape[1:-1]]
        convolution = convolution_of(first.convolution, axes, 1, honoured(precision), options)
        return Likeness(kind, convolution, (first.frame, second.frame), type_of(result))

    dtype = type_of(equation.invars[0]).dtype
    for product in (each for each in Product.readings(equation) if each.image in images):
        with suppress(IrregularError):
            if (image := images[product.image]).whole(product.axis) == image.channel_axis:
                kind = Pass.BACKWARD_DATA if product.inner else Pass.FORWARD
                found = likeness(kind, image, image.resized(shape_of(result), product.order))
                # Beyond a bias, XLA runs pointwise work on a product in a kernel of its own, where we have an epilogue.
                has_work = any(each and is_pointwise(each) for each in images.readers[result])
                xla_us = costs.product_us(found.problem(dtype)) + has_work * costs.xla_us(bytes_of(result))
                yield Offer(found, _on_pixels, found, [product.image, product.matrix], result, xla_us)
    for first, second, own in _over_pixels(equation, images):
        reader, *others = images.readers[result] or [None]
        is_swapped = bool(reader and not others and reader.primitive is lax.transpose_p)
        pair = [first, second][:: -1 if is_swapped != bool(own) else 1]
        found = likeness(Pass.BACKWARD_WEIGHT, *pair)
        operands = equation.invars[:: -1 if is_swapped else 1]
        yield Offer(found, _on_filter, (found, is_swapped), operands, result, costs.product_us(found.problem(dtype)))


def _over_pixels(equation: JaxprEqn, images: Images) -> Iterator[tuple[Image, Image, int]]:
    """If it sums over all but the channels of the operand with this index: that image, and the other in its order."""
    summed, shared = equation.params["dimension_numbers"]
    pairs = zip(equation.invars, summed, strict=True)
    free = [[axis for axis in range(type_of(each).ndim) if axis not in axes] for each, axes in pairs]
    for own, other in ((0, 1), (1, 0)) if not shared[0] and [*map(len, free)] == [1, 1] else ():
        with suppress(IrregularError):
            if (image := images.get(equation.invars[own])) and image.whole(free[own][0]) == image.channel_axis:
                size = shape_of(equation.invars[other])[free[other][0]]
                places = dict(zip(summed[other], summed[own], strict=True))
                channels = (Factor(image.channel_axis, 1, size),) * (size > 1)
                axes = (image.frame.axes[places[at]] if at in places else channels for at in range(len(places) + 1))
                frame = replace(image.frame, base_shape=(*image.frame.base_shape[:-1], size), axes=tuple(axes))
                yield image, image._replace(frame=frame), own


def _on_pixels(likeness: Likeness, image: jax.Array, matrix: jax.Array) -> jax.Array:
    w = lax.expand_dims(matrix, range(len(likeness.convolution.axes)))
    return typed_like(likeness.left(likeness.bound(likeness.entered(image), w)), likeness.out)


def _on_filter(settings: tuple[Likeness, bool], x: jax.Array, y: jax.Array) -> jax.Array:
    """If the program transposes the result, the pass gives it so, and XLA drops both transpositions."""
    likeness, is_swapped = settings
    w = likeness.bound(likeness.entered(x), likeness.entered(y, 1))
    matrix = lax.reshape(w, w.shape[-2:])
    return typed_like(matrix.T if is_swapped else matrix, likeness.out)
