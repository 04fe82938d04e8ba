"""Cuts the gradient of max and min pooling in two: the choices, which the forward pass can make, and a gather.

Zeros that the program puts around the image become the pooling's own, and so does the crop that is their gradient.
Zeros around a pass's operand that it has not taken over become a pooling of one tap, which a sweep can store.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from jax.extend.core import JaxprEqn

from jaxconv.addressing import Pick, Pooling, Window
from jaxconv.fusion.indexing.windows import is_plain, is_unsharded, pooling_of
from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of, type_of, variables
from jaxconv.fusion.jaxprs.constants import Constants
from jaxconv.fusion.jaxprs.equations import Equations, Program
from jaxconv.fusion.jaxprs.pending import PENDING_WINDOW, pending
from jaxconv.fusion.jaxprs.primitives import Kind, name_of, row_of
from jaxconv.ops.fused import kind_of
from jaxconv.ops.pooling import pooled, unpooled

_MOST_WINDOWS = 9  # Over one pixel.


def with_pooling(program: Program) -> Program:
    if not any(row_of(each).kind is Kind.WINDOW or name_of(each) == "pad" for each in program.equations):
        return program
    writer = _Writer(program)
    for equation in program.equations:
        if equation.invars and is_viewable(equation.invars[0]) and (new := writer.instead_of(equation)):
            writer.written.replace(equation.outvars, new.outvars)
        else:
            writer.written.add(equation)
    return writer.written.program(program.results)


class _Writer:
    def __init__(self, program: Program) -> None:
        self.written = Equations(inlines=False, merges=False)
        self._makers: dict[Any, JaxprEqn] = {each: own for own in program.equations for each in own.outvars}
        self._images = {value for each in program.equations if kind_of(each) for value in variables(each.invars)}
        self._constants, self._gathers = Constants(self._makers), dict[Any, JaxprEqn]()

    def instead_of(self, equation: JaxprEqn) -> JaxprEqn | None:
        """The last of the equations that it has written in this one's place, if any."""
        if (found := pooling_of(equation)) and prod(each.covers for each in found.windows) <= _MOST_WINDOWS:
            image = equation.invars[-1]
            own, inner = _within_zeros(found, image, self._makers.get(image), self._constants)
            if found.pick.is_choice:
                choices = self._added(equation, pooled, own, [inner]).outvars
                return self._gather(equation, found.windows, [equation.invars[0], *choices])
            return self._added(equation, pooled, own, [inner], type_of(equation.outvars[0])) if own.has_zeros else None
        if (whole := self._gathers.get(equation.invars[0])) and (starts := _crop_starts(equation)):
            pairs = zip(whole.params["settings"][0], starts, strict=True)
            windows = tuple(replace(each, low=each.low + start) for each, start in pairs)
            return self._gather(equation, windows, whole.invars) if is_unsharded(windows, equation.outvars[0]) else None
        if not self._images.isdisjoint(equation.outvars) and (found := _zeros_around(equation, self._constants)):
            return self._added(equation, pooled, found, equation.invars[:1], type_of(equation.outvars[0]))
        return None

    def _gather(self, place: JaxprEqn, windows: tuple[Window, ...], atoms: Sequence[Any]) -> JaxprEqn:
        (result,) = place.outvars
        self._gathers[result] = self._added(place, unpooled, (windows, shape_of(result)), atoms, type_of(result))
        return self._gathers[result]

    def _added(self, place: JaxprEqn, function: Any, settings: Any, atoms: Sequence[Any], aval: Any = None) -> JaxprEqn:
        self.written.add(new := pending(place, function, settings, atoms, primitive=PENDING_WINDOW, aval=aval))
        return new


def _zeros_around(equation: JaxprEqn, constants: Constants) -> Pooling | None:
    """A `pad` with zeros, as windows of one tap."""
    if name_of(equation) != "pad" or not is_plain(equation, equation.invars[0]):
        return None
    widths, fill = equation.params["padding_config"], constants.of(equation.invars[1])
    if fill is None or any(fill.tobytes()) or not all(min(each[:2]) >= 0 == each[2] for each in widths):
        return None
    windows = tuple(
        Window(size, low=int(each[0])) for size, each in zip(shape_of(equation.outvars[0]), widths, strict=True)
    )
    return Pooling(Pick.MAXIMUM, windows, has_zeros=True) if is_unsharded(windows, equation.invars[0]) else None


def _within_zeros(pooling: Pooling, image: Any, maker: JaxprEqn | None, constants: Constants) -> tuple[Pooling, Any]:
    """The same pooling of the image that was padded, if the pooling has no padding of its own."""
    has_padding = any(
        each.low or each.high(size) > 0 for each, size in zip(pooling.windows, shape_of(image), strict=True)
    )
    if has_padding or not maker or not (zeros := _zeros_around(maker, constants)):
        return pooling, image
    windows = (replace(each, low=own.low) for each, own in zip(pooling.windows, zeros.windows, strict=True))
    return Pooling(pooling.pick, tuple(windows), has_zeros=True), maker.invars[0]


def _crop_starts(equation: JaxprEqn) -> list[int]:
    """Where the result starts in the operand, if it is a plain part of that."""
    name, given = name_of(equation), equation.params
    if name not in ("slice", "pad") or not is_plain(equation, equation.outvars[0]):
        return []
    if name == "slice":
        return [*map(int, given["start_indices"])] if max(given["strides"] or [1]) == 1 else []
    widths = given["padding_config"]
    return [-int(each[0]) for each in widths] if all(max(each[:2]) <= 0 == each[2] for each in widths) else []
