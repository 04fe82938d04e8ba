"""The largest convolution that jaxconv takes."""

from math import prod
from typing import Any

from jaxconv.ops.call import Call
from jaxconv.problem import MAX_EXTENT

MAX_ELEMENTS = 2**40


class TooLargeError(ValueError):
    pass


def check_limits(lhs: Any, rhs: Any, call: Call) -> None:
    def check(what: str, value: Any, most: int) -> None:
        if isinstance(value, int) and value > most:
            raise TooLargeError(f"{what} is {value}, but jaxconv takes at most 2**{most.bit_length() - 1}")

    for name, shape in (("lhs", lhs.shape), ("rhs", rhs.shape), ("the result", call.out.shape)):
        check(f"the number of elements of {name}, of shape {shape},", prod(shape), MAX_ELEMENTS)
        for size in shape:
            check(f"an axis of {name}, of shape {shape},", size, MAX_EXTENT)
    lhs_spec, rhs_spec, _ = call.dimension_numbers
    check(f"the number of taps of rhs, of shape {rhs.shape},", prod(rhs.shape[i] for i in rhs_spec[2:]), MAX_EXTENT)
    for i, (low, high) in enumerate(call.padding):
        size, taps = lhs.shape[lhs_spec[2 + i]], rhs.shape[rhs_spec[2 + i]]
        check(f"window_strides[{i}]", call.window_strides[i], MAX_EXTENT)
        check(f"spatial axis {i} of rhs, times rhs_dilation[{i}],", taps * call.rhs_dilation[i], MAX_EXTENT)
        padded = size * call.lhs_dilation[i] + abs(low) + abs(high)
        check(f"spatial axis {i} of lhs, with lhs_dilation[{i}] and padding[{i}],", padded, MAX_EXTENT)
