"""How a mesh divides a convolution among devices, as far as the types of its tensors say."""

from dataclasses import dataclass, replace
from math import prod

from jaxconv.plan import require
from jaxconv.problem import Problem


@dataclass(frozen=True)
class Division:
    """The number of shards along each axis. `channels` and `features` divide those of one group.

    `examples` counts the shards of the batch and of the instances. `devices` counts all devices along the mesh's
    Explicit axes. Along its Auto axes only XLA will know the sharding.
    """

    pixels: tuple[int, ...] = ()
    groups: int = 1
    channels: int = 1
    features: int = 1
    examples: int = 1
    devices: int = 1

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

    def of_sweep(self, tensor: str) -> "Division":
        """That of a depthwise layer on "x" or "y"."""
        groups = self.groups * (self.channels if tensor == "x" else self.features)
        return replace(self, groups=groups, channels=1, features=1)

    def check_occupied(self, problem: Problem, devices: int) -> None:
        """Raises UnservedError if XLA, which divides our calls by examples only, would have to gather an image."""
        examples, automatic = problem.instances * problem.batch, max(1, devices // self.devices)
        require(
            automatic == 1 or (isinstance(examples, int) and examples % (automatic * self.examples) == 0),
            f"a batch of {examples} does not divide among {automatic * self.examples} devices, and on Auto axes only "
            "XLA knows what else is sharded. With Explicit axes it runs on jaxconv",
        )
