"""Execute one product as PTX: `python -m tests.support.ptx a100 q4@3x150x4352 w4@1x20x512/int8`."""

import functools
import sys
import time

import jax.numpy as jnp

import gizquant_jax as gq
from gizquant_jax._ops import selftest
from tests.support import ptx
from tests.support.helpers import distance, gaussian


def report(chip, case):
    format, _, rest = case.partition("@")
    shape, _, activations = rest.partition("/")
    tokens, outputs, inputs = map(int, shape.split("x"))
    q = selftest.sample_weight(format, "gpu", outputs, inputs)
    x = jnp.asarray(gaussian(tokens, q.shape[1]), jnp.bfloat16)
    linear = functools.partial(gq.linear, activations=activations or None)
    start = time.process_time()
    found = ptx.execute(linear, x, q, chip=chip)
    error = distance(found, linear(x.astype(jnp.float32), q, implementation="xla"))
    print(f"{case}: error {error:.1e}, {time.process_time() - start:.1f} s", flush=True)


if __name__ == "__main__":
    for case in sys.argv[2:]:
        report(sys.argv[1], case)
