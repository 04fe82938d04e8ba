"""How a mesh divides a convolution among devices, as far as the types of its tensors say."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, lcm, prod

from jaxconv.plan import require
from jaxconv.problem import Axis

_FEW, _THICKNESS = 4, 8


@dataclass(frozen=True)
class Division:
    """The number of shards along each axis. `channels` and `features` divide those of one group.

    `examples` counts the shards of the batch and of the instances. `devices` counts all devices along the mesh's
    Explicit axes. Along its Auto axes only XLA will know the sharding. A mesh that `has_one_axis` has no other of a
    size over 1.
    """

    pixels: tuple[int, ...] = ()
    groups: int = 1
    channels: int = 1
    features: int = 1
    examples: int = 1
    devices: int = 1
    has_one_axis: bool = False

    @property
    def cuts(self) -> int:
        """The shards of one example."""
        return prod(self.pixels) * self.groups * self.channels * self.features

    @property
    def has_slabs(self) -> bool:
        return prod(self.pixels) > 1

    @property
    def swapped(self) -> "Division":
        """That of the layer from y to x."""
        return replace(self, channels=self.features, features=self.channels)

    @property
    def summary(self) -> str:
        counts = {name: getattr(self, name) for name in ("groups", "channels", "features")}
        words = [f"pixels in {'x'.join(map(str, self.pixels))} slabs"] * self.has_slabs
        return ", ".join(words + [f"{name} in {count} shards" for name, count in counts.items() if count > 1])

    def of_image(self, tensor: str) -> "Division":
        """That of "x" or "y" alone, with all shards of its channels as groups."""
        groups = self.groups * (self.channels if tensor == "x" else self.features)
        return replace(self, groups=groups, channels=1, features=1)

    def batch_shards(self, devices: int) -> int:
        """The most shards that the batch could have."""
        return gcd(devices, lcm(max(1, devices // min(self.cuts, self.devices)), self.examples))

    def among(self, devices: int, examples: int, axes: Sequence[Axis], *, strict: bool) -> "Division":
        """The division to use if XLA has so many devices. Raises UnservedError if lax would be divided better.

        Where the batch cannot occupy the Auto axes, something else is likely to be sharded. On a mesh of several axes
        XLA gets some sharded convolutions wrong, so there the pixels are cut in a way that suits the usual shardings.
        """
        automatic = max(1, devices // self.devices)
        if automatic == 1 or not all(isinstance(size, int) for size in (examples, *(axis.size for axis in axes))):
            return self
        if (idle := automatic // gcd(automatic, max(1, examples // self.examples))) == 1:
            return self
        require(
            strict or not self.has_one_axis,
            f"a batch of {examples} does not divide among {automatic} devices, and on an Auto axis only XLA knows what "
            "else is sharded. With an Explicit axis it runs on jaxconv",
        )
        known = zip(axes, self.pixels, strict=False)
        return replace(
            self, pixels=tuple(count * _slabs(axis, count, idle, i) for i, (axis, count) in enumerate(known))
        )


def _slabs(axis: Axis, count: int, devices: int, index: int) -> int:
    """The pieces for each of `count` slabs: enough if this axis and those before it share the devices evenly.

    Beyond a few, they stay much longer than their halos.
    """
    length = gcd(axis.size, axis.out) // count
    fitting = (each for each in range(1, devices + 1) if gcd(devices, length) % each == 0)
    return max(
        each
        for each in fitting
        if each ** (index + 1) <= devices and (each <= _FEW or length // each >= _THICKNESS * max(1, axis.reach))
    )
