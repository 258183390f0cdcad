"""A backend that makes the CPU pass for a chip with kernels, into which a test plants faults.

As a program, it multiplies once and prints what happened: `FAULT [PORT PROCESS_ID]`.
"""

import json
import os
import sys
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import gizquant_jax as gq
from gizquant_jax._backends import dispatch, xla
from gizquant_jax.pallas.tpu_target import TpuTarget

MARK = 1 + 2**-10
"""A sound kernel's results are larger by this factor, which shows that it ran."""


def _refuse(y):
    raise NotImplementedError("Mosaic cannot lower this")


def _exhaust(y):
    raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")


FAULTS = {
    "none": lambda y: y,
    "wrong": lambda y: y * 1.05,
    "one value": lambda y: y.at[-1, -1].add(jnp.abs(y).max() / 20),
    "nan": lambda y: y.at[0, 0].set(jnp.nan),
    "refused": _refuse,
    "out of memory": _exhaust,
    "abort": lambda y: os._exit(134),
    "hang": lambda y: threading.Event().wait(),
}


class Kernels:
    """Stands for a module of kernels. It has the fault only where `when(x, q)` holds."""

    def __init__(self, fault="none", when=lambda x, q: True):
        self.fault, self.when, self.trials = FAULTS[fault], when, 0

    def _planted(self, y, x, q):
        self.trials += threading.current_thread().name == "gizquant kernel trial"
        return self.fault(y) if self.when(x, q) else y

    def linear(self, x, q, target, groups):
        y = x.astype(jnp.float32) @ xla.decode(q, jnp.float32, q.size).T * MARK
        return self._planted(y, x, q)

    def linear_transposed(self, y, q, target, groups):
        return self._planted(y @ xla.decode(q, jnp.float32, q.size) * MARK, y, q)


def backend_of(module):
    class Planted(dispatch.Tpu):
        platform, interpreted = "cpu", False

        def kernels(self):
            return module, TpuTarget(interpret=False, has_int8_product=True)

    return Planted


def path_taken(y, x, q):
    """Whose result `y` is. It fails for a wrong one."""
    exact = np.asarray(x, np.float64) @ np.asarray(gq.decode(q, implementation="xla")).T
    factor = np.vdot(y, exact) / np.vdot(exact, exact)
    np.testing.assert_allclose(y, exact * factor, atol=1e-4)
    return {0: "xla", 1: "pallas"}[round((factor - 1) / (MARK - 1))]


def main(fault, port=None, process_id=None):
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(process_id),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    kernels = Kernels(fault)
    dispatch.BACKENDS = (backend_of(kernels),)
    rng = np.random.default_rng(0)
    q = gq.encode(rng.standard_normal((16, 128), np.float32), "int8")
    # In a job, each process lowers a program of its own.
    x = rng.standard_normal((3 + 20 * int(process_id or 0), 128), np.float32)

    def outcome():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", gq.DenseWarning)
            try:
                path = path_taken(gq.linear(x, q), x, q)
            except gq.GizquantError as error:
                return {"error": str(error)}
        messages = [str(warning.message) for warning in caught]
        return {"path": path, "reason": gq.plan(q, x=x).reason, "warnings": messages}

    outcomes = [outcome()]
    if port:
        os.environ[dispatch.ENVIRONMENT_VARIABLE] = "pallas"
        outcomes.append(outcome())
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
