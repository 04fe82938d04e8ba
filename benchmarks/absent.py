"""XLA's CUDA plugin as a compiler for H100s that are not there. It shows what XLA's GPU passes make of a program."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
from jax.experimental import topologies

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 85000000000  memory_bandwidth: 3352320000000
}
"""


@cache
def devices(count: int = 1) -> Sequence[Any]:
    return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=f"1x1x{count}").devices


def compiled(function: Callable[..., Any], *inputs: Any, **jit_arguments: Any) -> Any:
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices(), ("device",)), jax.P())
    shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding), inputs)
    return jax.jit(function, **jit_arguments).lower(*shapes).compile()
