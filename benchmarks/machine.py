"""Print, as JSON, the hardware, the versions and the matrix-product rates: `python -m benchmarks.machine cpu 3072`."""

import json
import os
import platform
import sys
import timeit
from collections.abc import Callable
from importlib.metadata import distributions
from typing import Any

import cpuinfo
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import scipy.linalg  # noqa: F401  (loads the BLAS that JAX's and scikit-learn's factorisations use)
from threadpoolctl import threadpool_info

SETTINGS = ("OPENBLAS_", "OMP_", "MKL_", "XLA_FLAGS", "JAX_DISABLE_")  # variables that change a library's speed
PACKAGES = {
    "kernax-ridge", "jax", "jaxlib", "numpy", "scipy", "scikit-learn", "torch", "gpytorch", "gpjax", "tinygp",
    "himalaya", "pykeops",
}  # fmt: skip


def product_rate(dtype: str, size: int, device: str) -> float:
    """Operations a second in the best of a few products, by XLA or NumPy, whichever is faster."""
    matrix = np.random.default_rng(0).random((size, size)).astype(dtype)
    transposed = matrix.T.copy()
    left, right = jnp.asarray(matrix), jnp.asarray(transposed)
    products: list[Callable[[], Any]] = [lambda: jnp.matmul(left, right, precision="highest").block_until_ready()]
    if device == "cpu":
        products.append(lambda: matrix @ transposed)
    return 2 * size**3 / min(min(timeit.repeat(product, number=1, repeat=4)) for product in products)


def describe(device: str, size: int) -> dict[str, Any]:
    with jax.enable_x64(True):
        rates = {dtype: product_rate(dtype, size, device) for dtype in ("float64", "float32")}
    return {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw"),
        "cores": psutil.cpu_count(),
        "memory": psutil.virtual_memory().total,
        "device": jax.devices(device)[0].device_kind,
        "blas": [
            f"{pool['internal_api']} {pool['version']} {pool.get('architecture')}, {pool['num_threads']} threads"
            for pool in threadpool_info()
            if pool["user_api"] == "blas"
        ],
        "settings": {name: value for name, value in os.environ.items() if name.startswith(SETTINGS)},
        "versions": {"python": platform.python_version()}
        | {package.name: package.version for package in distributions() if package.name.lower() in PACKAGES},
        "flops": rates,
    }


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1], int(sys.argv[2]))))
