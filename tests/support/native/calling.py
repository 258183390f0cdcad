"""Making calls of the installed library, and calls that it must refuse."""

import jax
import numpy as np

from gizquant_jax._backends.native import library


def failures(chosen):
    all_results = on_each_instruction_set([case.call for case in chosen])
    return [
        f"{name}: {failure}"
        for case, by_name in zip(chosen, all_results, strict=True)
        for name, results in by_name.items()
        if (failure := case.failure(results))
    ]


def on_each_instruction_set(calls):
    """The results of each call, by instruction set. One program makes them all."""

    names = library.load().instruction_sets
    assert names, library.load().unsupported_reason

    def run(call, operands):
        return {name: call._replace(operands=operands).run(name) for name in names}

    program = jax.jit(lambda all_operands: list(map(run, calls, all_operands)))
    return program([call.operands for call in calls])


def misfits(call):
    """The call with one array longer along one axis, of another dtype, or without an axis."""
    for field in ("operands", "results"):
        arrays = getattr(call, field)
        for name, array in library.named_arrays(arrays):
            grown = np.add(array.shape, np.eye(array.ndim, dtype=int))
            others = [(tuple(map(int, shape)), array.dtype) for shape in grown]
            for shape, dtype in [*others, (array.shape, np.int16), (array.shape[-2:], array.dtype)]:
                make = np.zeros if field == "operands" else jax.ShapeDtypeStruct
                yield call._replace(**{field: arrays | {name: make(shape, dtype)}})
