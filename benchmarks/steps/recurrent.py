"""Models that are differentiated through a loop of gated cells."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.steps.networks import conv, group_norm

_shared = partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})


class _Cells(nn.Module):
    @nn.compact
    def __call__(self, states: list[Any], x: Array) -> tuple[list[Any], Array]:
        frame, renewed = x, []
        for hidden, cell in states:
            gates = conv(jnp.concatenate([x, hidden], -1), 4 * hidden.shape[-1], 5)
            enter, forget, leave, change = jnp.split(gates, 4, -1)
            cell = nn.sigmoid(forget + 1) * cell + nn.sigmoid(enter) * jnp.tanh(change)
            x = nn.sigmoid(leave) * jnp.tanh(cell)
            renewed.append((x, cell))
        return renewed, conv(x, frame.shape[-1], 1)


def conv_lstm(frames: Array) -> Array:
    """Two layers that predict each next frame, after Shi et al. (2015). Time is the second axis."""
    zeros = jnp.zeros((len(frames), *frames.shape[2:-1], 64), frames.dtype)
    return _shared(_Cells, in_axes=1, out_axes=1)()([(zeros, zeros)] * 2, frames)[1]


def _warped(features: Array, flow: Array) -> Array:
    """Each pixel of one example takes the features at the nearest place to which its flow points."""
    places = jnp.round(jnp.indices(flow.shape[:2]) + jnp.moveaxis(flow, -1, 0)).astype(int)
    return features.at[places[0], places[1]].get(mode="clip")


class _Update(nn.Module):
    @nn.compact
    def __call__(self, state: tuple[Array, Array], given: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        hidden, flow, (first, second, context) = state[0], jax.lax.stop_gradient(state[1]), given
        match = nn.relu(conv(nn.relu(conv(first * jax.vmap(_warped)(second, flow), 256, 1)), 192, 3))
        moved = nn.relu(conv(nn.relu(conv(flow, 128, 7)), 64, 3))
        x = jnp.concatenate([context, nn.relu(conv(jnp.concatenate([match, moved], -1), 126, 3)), flow], -1)
        for taps in ((1, 5), (5, 1)):
            gate, both = partial(nn.Conv, 128, taps, dtype=x.dtype), jnp.concatenate([hidden, x], -1)
            update, reset = nn.sigmoid(gate()(both)), nn.sigmoid(gate()(both))
            hidden = (1 - update) * hidden + update * jnp.tanh(gate()(jnp.concatenate([reset * hidden, x], -1)))
        flow += conv(nn.relu(conv(hidden, 256, 3)), 2, 3)
        return (hidden, flow), flow


def flow_refinement(pairs: Array) -> Array:
    """Twelve updates of an optical flow, after RAFT by Teed and Deng (2020). It warps where that looks up a volume."""
    x = pairs.reshape(-1, *pairs.shape[2:])
    for features, taps in ((64, 7), (96, 3), (128, 3)):
        x = nn.relu(group_norm(conv(x, features, taps, 2), 8))
    first, second = jnp.split(conv(x, 256, 1), 2)
    hidden, context = jnp.split(conv(first, 256, 1), 2, -1)
    state = jnp.tanh(hidden), jnp.zeros((*first.shape[:-1], 2), x.dtype)
    return _shared(_Update, in_axes=nn.broadcast, length=12)()(state, (first, second, nn.relu(context)))[1]
