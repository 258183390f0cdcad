"""The public names with their signatures, as tests/data/api.txt lists them."""

import inspect
import types

import gizquant_jax as gq

MEMBERS = {
    "Quantized": (
        "T bits_per_weight dtype format input_axes layout leaves mT nbytes ndim replace scheme "
        "shape size stack"
    ),
    "KVCache": "append capacity empty format grown lengths nbytes partition_specs",
    "Format": "code_dtype id name scaled",
    "models.Model": "apply logits save with_params",
}


def described(name, value):
    if not callable(value):
        return f"{name} = {value}" if type(value) is int else name
    if value in (
        gq.Quantized,
        gq.Format,
        gq.KVCache,
        gq.models.Generation,
        gq.GizquantError,
        gq.DenseWarning,
    ):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters)}"


def public_names(module=gq, prefix=""):
    for name in dir(gq) if module is gq else module.__all__:
        value = getattr(module, name)
        if isinstance(value, types.ModuleType):
            yield from public_names(value, f"{name}.")
        else:
            yield described(prefix + name, value)
            for member in MEMBERS.get(prefix + name, "").split():
                is_field = member in getattr(value, "__dataclass_fields__", ())
                attribute = None if is_field else getattr(value, member)
                yield described(f"{prefix}{name}.{member}", attribute)
