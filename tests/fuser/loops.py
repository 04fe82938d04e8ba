"""Random programs as the bodies of loops, in the forms that users write."""

import random
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from tests.fuser.graphs import FORMS, Program


def counted(body, carry, stack):
    def step(index, state):
        carry, (loss, _) = body(state[0], stack[index])
        return carry, state[1] + loss

    return lax.fori_loop(0, len(stack), step, (carry, jnp.zeros((), carry.dtype))) if len(stack) else (carry, ())


def mapped(body, carry, stack):
    return carry, lax.map(lambda own: body(carry, own), stack)


def nested(body, carry, stack):
    return lax.scan(partial(lax.scan, body), carry, jnp.stack([stack, -stack]))


def checkpointed(body, carry, stack, **settings):
    return lax.scan(jax.checkpoint(body, **settings), carry, stack)


def with_vmap_inside(body, carry, stack):
    carries, results = lax.scan(jax.vmap(body, (0, None)), jnp.stack([carry, -carry]), stack)
    return carries.mean(0), results


def one_after_another(body, carry, stack):
    """The second loop reads a stack of the first before any differentiation."""
    carry, carries = lax.scan(lambda carry, own: (body(carry, own)[0],) * 2, carry, stack)
    return lax.scan(lambda carry, both: body(carry * jnp.tanh(both[0]), both[1]), carry, (carries, stack), reverse=True)


LOOPS = {
    "scan": lax.scan,
    "reverse": partial(lax.scan, reverse=True),
    "unroll": partial(lax.scan, unroll=2),
    "fori_loop": counted,
    "map": mapped,
    "nested": nested,
    "checkpoint": partial(checkpointed, prevent_cse=False),
    "policy": partial(checkpointed, policy=jax.checkpoint_policies.dots_saveable),
    "vmap_inside": with_vmap_inside,
    "two_loops": one_after_another,
}


class Looped:
    """It has the interface of a `Program`, which is its body. The iterations share their parameters, or do not."""

    def __init__(self, seed, dtype="float64"):
        self.body, chance = Program(seed, dtype), random.Random(seed * 3)
        self.name, self.length = [*LOOPS][seed % len(LOOPS)], chance.choice([0, 1, 2, 2, 3, 3, 3, 3])
        self.is_shared, self.shows_carry = chance.random() < 0.5, chance.random() < 0.4

    def __getattr__(self, name):
        return getattr(self.body, name)

    def __call__(self, parameters, x):
        def body(carry, own):
            loss, shown = self.body(parameters if self.is_shared else own, carry)
            last = [each for each in self.body.values if each.shape == carry.shape][-1]
            return carry / 2 + jnp.tanh(last), (loss, [*shown, *[carry] * self.shows_carry])

        stack = jnp.stack([jnp.roll(parameters, index) for index in range(3)])[: self.length]
        carry, results = LOOPS[self.name](body, x, stack)
        return sum(jnp.square(each).sum() / max(1, each.size) for each in jax.tree.leaves((carry, results))), results


def _twice(function):
    def norm(parameters, x):
        return sum(jnp.square(each).mean() for each in function(parameters, x)[1])

    return jax.value_and_grad(norm, (0, 1))


def _accumulated(function):
    def total(parameters, x):
        def step(total, own):
            return total + function(parameters, own)[1][0], None

        return lax.scan(step, jnp.zeros_like(parameters), jnp.stack([x, jnp.flip(x)]))[0]

    return total


AROUND = {
    **FORMS,
    "twice": lambda program, wrap: wrap(_twice(FORMS["step"](program, lambda function: function))),
    "twice_outside": lambda program, wrap: _twice(FORMS["step"](program, wrap)),
    "micro_batches": lambda program, wrap: wrap(_accumulated(FORMS["step"](program, lambda function: function))),
}


def form_of(seed):
    return random.Random(seed * 11).choice([*AROUND, *["step"] * 8])
