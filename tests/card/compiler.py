"""XLA's compiler for an H100, which needs NVIDIA's tools but no card. Nothing is run."""

import functools
import math
import re
from importlib.util import find_spec
from pathlib import Path

import jax
from jax.experimental import topologies

# From NVIDIA's data sheet, as XLA's GpuTargetConfigProto names them.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 << 30,
    "memory_bandwidth": 3_350_000_000_000,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}


@functools.cache
def _on_h100():
    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = f'platform_name: "CUDA" runtime_version {{ major: 13 }} gpu_device_info {{ {fields} }}'
    (card,) = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1").devices
    return jax.sharding.SingleDeviceSharding(card)


class Program:
    """function(*arguments), compiled. Only the arguments' shapes and types count."""

    def __init__(self, function, *arguments):
        tools = Path(find_spec("nvidia").submodule_search_locations[0]) / "cu13"
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=_on_h100()), arguments)
        options = {"xla_gpu_autotune_level": 0, "xla_gpu_cuda_data_dir": str(tools)}
        compiled = jax.jit(function).lower(*shapes).compile(options)
        sizes = compiled.memory_analysis()
        self.text, self.bytes = compiled.as_text(), sizes.temp_size_in_bytes + sizes.output_size_in_bytes

    def largest_float64(self):
        """The entries of the largest float64 value, whether it is stored or lives inside a fused loop."""
        shapes = re.findall(r"f64\[([\d,]+)\]", self.text)
        return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)
