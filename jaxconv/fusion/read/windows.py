"""Average pooling sums windows, which is a depthwise convolution with a filter of ones. So is its gradient."""

from collections.abc import Iterator
from math import prod

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxconv.costs import Costs
from jaxconv.fusion.indexing.views import IrregularError
from jaxconv.fusion.jaxprs.atoms import bytes_of, is_viewable, shape_of, type_of
from jaxconv.fusion.jaxprs.primitives import is_widening, name_of
from jaxconv.fusion.jaxprs.splicing import typed_like
from jaxconv.fusion.read.images import Images
from jaxconv.fusion.read.likeness import EXACT, Likeness, Offer, convolution_of
from jaxconv.ops.convolution import Options
from jaxconv.problem import FLOATS, Axis, Pass

_TAP_INSTRUCTIONS = 4  # XLA loads and masks each tap for each result.


def window_offers(equation: JaxprEqn, images: Images, options: Options, costs: Costs) -> Iterator[Offer]:
    """JAX writes the gradient of strided windows as windows over a cotangent with zeros between its pixels."""
    given, (source,), (result,) = equation.params, equation.invars, equation.outvars
    if source not in images or max(given["base_dilation"]) > 1:
        return
    steps = (given[key] for key in ("window_dimensions", "window_strides", "window_dilation", "padding"))
    windows = zip(shape_of(source), *steps, strict=True)
    axes = [Axis(size, *map(int, own), *map(int, ends)) for size, *own, ends in windows]
    kind, maker = Pass.FORWARD, images.makers.get(source)
    is_padded = maker and name_of(maker) == "pad" and images.constants.is_zero(maker.invars[1])
    if maker and is_padded and is_viewable(maker.invars[0]) and all(each.stride == 1 for each in axes):
        kind = Pass.BACKWARD_DATA
        spaces = zip(axes, maker.params["padding_config"], shape_of(maker.invars[0]), strict=True)
        axes = [
            Axis(axis.out, axis.taps, int(gap) + 1, axis.dilation, axis.reach - axis.low - int(low)).giving(size)
            for axis, (low, _, gap), size in spaces
        ]
        image, source = images[source].resized(shape_of(maker.invars[0])), maker.invars[0]
    else:
        image = images[source]
    if (maker := images.makers.get(source)) and is_widening(maker) and type_of(maker.invars[0]).dtype.name in FLOATS:
        source = maker.invars[0]

    own = [Axis(size, 1) for size in image.frame.base_shape]
    for index, axis in (each for each in enumerate(axes) if each[1] != Axis(each[1].size, 1)):
        if not 0 < (place := image.whole(index)) < image.channel_axis:
            raise IrregularError
        own[place] = axis
    convolution = convolution_of(image.convolution, own[1:-1], image.frame.base_shape[-1], EXACT, options)
    found = Likeness(kind, convolution, (image.frame, image.resized(shape_of(result)).frame), type_of(result))
    instructions = _TAP_INSTRUCTIONS * type_of(result).size * prod(each.taps for each in axes)
    yield Offer(found, _summed, found, [source], result, costs.xla_us(bytes_of(source), bytes_of(result), instructions))


def _summed(likeness: Likeness, image: jax.Array) -> jax.Array:
    ones = jnp.ones(likeness.operands(image.dtype)[1].shape, image.dtype)
    return typed_like(likeness.left(likeness.bound(likeness.entered(image), ones)), likeness.out)
