"""Finds the values that could stay in pieces along their channels, because the program joins or splits them there.

A *region* is all that pointwise work and renamings link to a pass's image. It can stay in pieces if nothing enters or
leaves it but through passes, broadcasts, sums over pixels, and *joints*: concatenations, splits, slices and their like.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var

from jaxconv.fusion.assign.graph import is_regular_pass
from jaxconv.fusion.assign.statistics import Reach, fed_back
from jaxconv.fusion.indexing import frames
from jaxconv.fusion.indexing.views import Factor, IrregularError, View
from jaxconv.fusion.jaxprs.atoms import is_viewable, shape_of, type_of
from jaxconv.fusion.jaxprs.constants import Constants
from jaxconv.fusion.jaxprs.equations import readers_of
from jaxconv.fusion.jaxprs.pointwise import is_pointwise, operation_name
from jaxconv.fusion.jaxprs.primitives import name_of
from jaxconv.internals import placement
from jaxconv.ops.primitives import KINDS, tensors_of
from jaxconv.plan import require
from jaxconv.problem import FLOATS

_JOINING, _SPLITTING = ("concatenate", "pad"), ("split", "slice")
_DEEPEST = 12  # Of the equations between a broadcast and a value that follows from broadcasts alone.


class Part(NamedTuple):
    """A value of the program that is the channels from `start` to `end` of one in a region."""

    value: Any
    start: int
    end: int
    frame: View


class Regions:
    """Iterating gives those that have a joint."""

    def __init__(self, equations: Sequence[JaxprEqn], results: Sequence[Any]) -> None:
        self.equations, self.readers = equations, readers_of(equations, results)
        self.makers = {variable: equation for equation in equations for variable in equation.outvars}
        self.constants = Constants(self.makers)
        self._free: dict[Var, bool] = {}

    def __iter__(self) -> Iterator["Region"]:
        wholes: list[Any] = [each.outvars[0] for each in self.equations if name_of(each) in _JOINING]
        wholes += [each.invars[0] for each in self.equations if name_of(each) in _SPLITTING]
        sizes, seen = {type_of(each).size for each in wholes if is_viewable(each)}, set[Var]()
        for equation in (each for each in self.equations if each.primitive in KINDS and is_regular_pass(each)):
            for image in (value for tensor, value in tensors_of(equation).items() if tensor != "w"):
                if image not in seen and type_of(image).size in sizes and not self.is_free(image):
                    region = Region(self, equation, image)
                    seen.update(region.frames)
                    yield from [region] * bool(region.joints)

    @cached_property
    def reach(self) -> dict[Var, Reach]:
        return fed_back(self.equations)

    def is_free(self, value: Any, depth: int = 0) -> bool:
        """Whether it follows from broadcasts alone. Its pieces are then made afresh, and it may have any readers."""
        if value not in self._free:
            maker = self.makers.get(value) if depth < _DEEPEST else None
            if maker and (frames.renaming(maker) or is_pointwise(maker)):
                large = (each for each in maker.invars if type_of(each).size == type_of(value).size)
                self._free[value] = all(is_viewable(each) and self.is_free(each, depth + 1) for each in large)
            else:
                self._free[value] = bool(maker and name_of(maker) == "broadcast_in_dim" and len(maker.invars) == 1)
        return self._free[value]


class Region:
    """`frames` place its values in an image of the pass `place`. Its other dicts are keyed by an equation's result.

    `passes` has each pass with the tensor that is in the region, and `joints` the parts of each joint. `windows` are
    max or min poolings. Such a one or a depthwise pass gives the region on its other side a joint.
    """

    def __init__(self, program: Regions, place: JaxprEqn, image: Var) -> None:
        self.program, self.place, self.shape = program, place, shape_of(image)
        self.instances = len(place.params["convolution"].mapped)
        self._channels = (Factor(len(self.shape) - 1, 1, self.shape[-1]),)
        self.frames: dict[Var, View] = {}
        self.passes: dict[Var, str] = {}
        self.joints: dict[Var, list[Part]] = {}
        self.sums: set[Var] = set()
        self.windows: set[Var] = set()
        self._todo: list[Var] = []
        self._opening = ""  # What first enters or leaves it in another way.
        self._join(image, View.of(self.shape))
        for value in self._todo:
            readers = [] if program.is_free(value) else program.readers[value]
            for visit, equation in ((self._made, program.makers.get(value)), *((self._read, each) for each in readers)):
                try:
                    _expect(equation and not any(placement(equation)) and visit(equation, value))
                except IrregularError:
                    other = f"{operation_name(equation)} needs" if equation else "the caller gives or gets"
                    self._opening = self._opening or f"{other} all the channels in one array"

    @property
    def pieces(self) -> list[tuple[int, int]]:
        ends = {end for parts in self.joints.values() for part in parts for end in (part.start, part.end)}
        return [*pairwise(sorted({0, self.shape[-1], *ends}))]

    def check_closed(self) -> None:
        require(not self._opening, self._opening)
        parts = ((part.start, part.end) for parts in self.joints.values() for part in parts)
        require(len(self.pieces) > 1 and set(parts) <= set(self.pieces), "its channels are cut in different places")

    @property
    def has_statistics(self) -> bool:
        return any(self.program.reach[each].size >= prod(self.shape) for each in self.sums)

    def _join(self, value: Any, frame: View) -> bool:
        _expect(is_viewable(value))
        if value not in self.frames:
            self.frames[value] = frame
            self._todo.append(value)
        return frames.are_alike(self.frames[value], frame)

    def _made(self, equation: JaxprEqn, value: Var) -> bool:
        if equation.primitive in KINDS:
            return self._pass(equation, value, KINDS[equation.primitive].result)
        if name_of(equation) in _JOINING:
            return self._joint(equation, value)
        is_copy = frames.renaming(equation) or (name_of(equation) == "broadcast_in_dim" and self.program.is_free(value))
        _expect(is_copy or is_pointwise(equation))
        own = [frames.of_operand(self.frames[value], equation, index) for index in range(len(equation.invars))]
        large = [(each, frame) for each, frame in zip(equation.invars, own, strict=True) if frames.is_full(frame)]
        _expect(all([self._join(*pair) for pair in large]))  # noqa: C419
        return True

    def _read(self, equation: JaxprEqn, value: Var) -> bool:
        frame, name = self.frames[value], name_of(equation)
        if equation.primitive in KINDS:
            return all(self._pass(equation, value, each) for each, own in tensors_of(equation).items() if own is value)
        if name in ("reduce_window_max", "reduce_window_min"):
            axis = next((at for at, each in enumerate(frame.axes) if each == self._channels), None)
            self.windows.add(equation.outvars[0])
            return axis is not None and _leaves_alone(equation, axis)
        if name in _SPLITTING:
            return self._joint(equation, value)
        if step := frames.renaming(equation):
            return self._join(equation.outvars[0], step.forth(frame))
        if name == "reduce_sum":
            pixels = range(self.instances + 1, len(self.shape) - 1)
            left = frames.summed(frame, equation.params["axes"])
            _expect(type_of(value).dtype.name in FLOATS and frames.varying(left).isdisjoint(pixels))
            self.sums.add(equation.outvars[0])
            return True
        is_alike = is_pointwise(equation) and shape_of(equation.outvars[0]) == shape_of(value)
        return is_alike and self._join(equation.outvars[0], frame)

    def _pass(self, equation: JaxprEqn, value: Var, tensor: str) -> bool:
        convolution = equation.params["convolution"]
        is_divisible = convolution.groups == 1 or (is_channelwise(equation) and convolution.division.cuts == 1)
        is_dense = is_regular_pass(equation) and is_divisible and len(convolution.mapped) == self.instances
        is_image = (
            tensor != "w" and shape_of(value) == self.shape and not self.frames[value].is_copy(range(len(self.shape)))
        )
        return is_dense and is_image and self.passes.setdefault(equation.outvars[0], tensor) == tensor

    def _joint(self, equation: JaxprEqn, value: Var) -> bool:
        """It must cut the whole of the channels, and no other axis."""
        frame, name, given = self.frames[value], name_of(equation), equation.params
        _expect(self._channels in frame.axes)
        axis, smalls = frame.axes.index(self._channels), equation.invars if name in _JOINING else equation.outvars
        if name == "pad":
            smalls, (first, *_) = smalls[:1], given["padding_config"][axis]
            is_plain = all(min(each[:2]) >= 0 == each[2] for each in given["padding_config"])
            _expect(is_plain and self.program.constants.is_zero(equation.invars[1]))
        else:
            first = given["start_indices"][axis] if name == "slice" else 0
            _expect(max(given.get("strides") or [1]) == 1 and given.get("dimension", given.get("axis", axis)) == axis)
        _expect(not any(isinstance(each, Literal) for each in smalls) and all(map(is_viewable, smalls)))
        ends = pairwise(accumulate((shape_of(each)[axis] for each in smalls), initial=int(first)))
        parts = [
            Part(each, start, end, frames.narrowed(frame, axis, end - start))
            for each, (start, end) in zip(smalls, ends, strict=True)
        ]
        _expect(all(shape_of(part.value) == part.frame.shape for part in parts))
        self.joints[equation.outvars[0]] = parts
        return True


def is_channelwise(equation: JaxprEqn) -> bool:
    """Whether the pass gives an image, each of whose channels follows from that one of its operand."""
    channels = {shape_of(value)[-1] for tensor, value in tensors_of(equation).items() if tensor != "w"}
    return 1 not in channels == {equation.params["convolution"].groups} and KINDS[equation.primitive].result != "w"


def _leaves_alone(windows: JaxprEqn, axis: int) -> bool:
    given = windows.params
    steps = (given[key][axis] for key in ("window_dimensions", "window_strides", "base_dilation"))
    return {*steps} == {1} and not any(given["padding"][axis])


def _expect(holds: object) -> None:
    if not holds:
        raise IrregularError
