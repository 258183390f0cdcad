"""Moving what an entry read onto its devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from gizquant_jax._backends.dispatch import Chip
from gizquant_jax._formats.quantized import Quantized
from gizquant_jax._ops.definitions import reordered
from gizquant_jax._ops.sharding import partition_specs


def _put(array: np.ndarray, sharding: Sharding | None) -> jax.Array | np.ndarray:
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array  # JAX would narrow it.
    if sharding is None:
        return jax.device_put(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def placed(value: Any, sharding: Sharding | None = None) -> Any:
    """What an entry read, on its devices and in their layout."""
    value = jax.device_get(value)
    if not isinstance(value, Quantized):
        return _put(value, sharding)
    device: Any = None if sharding is None else next(iter(sharding.device_set))
    chip = Chip.default() if device is None else Chip(device.platform)
    weight = reordered(value, chip.layout)
    if isinstance(sharding, jax.NamedSharding):
        return jax.tree.map(_put, weight, partition_specs(weight, sharding))
    return jax.tree.map(lambda leaf: _put(leaf, sharding), weight)
