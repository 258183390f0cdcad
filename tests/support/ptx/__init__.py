"""Runs a GPU program without a GPU, by executing the PTX of its Mosaic kernels in NumPy.

    y = ptx.execute(gq.linear, x, q, chip="a100")

The semantics are the PTX manual's. Asynchronous work is as late as the rules allow: a copy lands
only when it is awaited. What a chip would refuse, or get wrong only sometimes, raises `Fault`, and
an instruction or modifier that is not modelled raises `NotModelled`. There is no model of time, of
clusters, of tensor memory or of `ptxas`, and the lanes of a warp never race with each other.

It reads Mosaic's debugging output, so it is tied to the versions of jax that CI pins.
"""

from tests.support.ptx.faults import Fault, NotModelled
from tests.support.ptx.programs import execute, kernels, launches

__all__ = ["Fault", "NotModelled", "execute", "kernels", "launches"]
