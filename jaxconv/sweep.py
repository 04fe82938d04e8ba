"""One sweep in canonical form: a record that runs on an array [instances, batch, *sizes, channels], with no pass."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

from jaxconv.epilogue import Epilogue, Operand, Varies
from jaxconv.problem import ITEMSIZE, Problem


@dataclass(frozen=True)
class Sweep:
    """`finish` gets the array, of type `dtype`, in the place of a pass's sums. `siblings` is as in a `Problem`."""

    instances: int
    result_shape: tuple[int, ...]
    dtype: str
    finish: Epilogue
    siblings: int = 1
    merged_pixels: ClassVar[int] = 1

    @property
    def batch(self) -> int:
        return self.result_shape[0]

    @property
    def channels(self) -> int:
        return self.result_shape[-1]

    @property
    def pixels(self) -> int:
        return prod(self.result_shape[:-1])

    @property
    def sum_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def further(self) -> tuple[tuple[str, Operand], ...]:
        return tuple(("y", each) for each in self.finish.operands)

    @property
    def further_count(self) -> int:
        return len(self.further)

    @property
    def least_bytes(self) -> int:
        pixel_bytes = self.channels * sum(ITEMSIZE[each] for each in (self.dtype, *self.finish.full_dtypes))
        pixel_bytes += sum(ITEMSIZE[each.dtype] for each in self.finish.varying(Varies.PIXEL))
        pixel_bytes += sum(ITEMSIZE[str(each.dtype)] for each in self.finish.stores if each.per_pixel)
        for index, each in enumerate(self.finish.operands):
            size, repeats = ITEMSIZE[each.dtype], prod(own.repeats for own in each.map)
            if index in self.finish.copied:
                pixel_bytes += 2 * size * prod(each.shape(self.result_shape)) // self.pixels
            pixel_bytes -= size * self.channels * (repeats - 1) // repeats
        return self.instances * self.pixels * pixel_bytes

    @property
    def summary(self) -> str:
        sizes = "x".join(map(str, (self.instances * self.batch, *self.result_shape[1:-1])))
        return f"{self.dtype} {sizes} {self.channels} {self.finish.summary}"


Job = Problem | Sweep  # Whatever ends in an epilogue.
