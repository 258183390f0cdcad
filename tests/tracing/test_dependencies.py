"""What one value of a traced function depends on."""

import jax
import jax.numpy as jnp
import numpy as np

from gizquant_jax._tracing.dependencies import Slicer


def test_slices_name_their_arguments_and_are_alike_only_with_equal_constants():
    def layers(arrays):
        streams = [jnp.sin(arrays["x"])]
        for name, factor, shift in [("a", 2, 1), ("b", 2, 1), ("c", 3, 1), ("d", 2, 5)]:
            product = jax.nn.relu(streams[-1] @ arrays[name])
            streams.append(factor * product + np.full((2, 2), shift, np.float32))
        return streams

    slicer = Slicer(layers, dict.fromkeys("xdcba", jax.ShapeDtypeStruct((2, 2), np.float32)))
    streams = slicer.results
    slices = [slicer.between(streams[index], streams[index + 1]) for index in range(4)]
    assert [each.arguments for each in slices] == [("a",), ("b",), ("c",), ("d",)]
    assert [each.fingerprint == slices[0].fingerprint for each in slices] == [1, 1, 0, 0]
    assert slicer.between(None, streams[2]).arguments == ("x", "a", "b")
