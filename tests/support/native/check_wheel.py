"""Fails unless the installed package has native kernels that agree with XLA. Run it as a script."""

import numpy as np

import gizquant_jax as gq

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((48, 256), np.float32), rng.standard_normal((5, 256), np.float32)
    for format in ("q4", "w4", "t4"):
        q = gq.encode(w, format)
        plan = gq.plan(q)
        assert plan.implementation == "native", plan.reason
        for tokens in (x[:1], x):
            wanted = tokens @ np.asarray(gq.decode(q, "float32", "xla")).T
            for activations, tolerance in [(None, 1e-5), ("int8", 0.03)]:
                error = gq.linear(tokens, q, activations=activations) - wanted
                assert np.linalg.norm(error) < tolerance * np.linalg.norm(wanted), format
    print(f"{gq.__file__}: {plan.reason}")
