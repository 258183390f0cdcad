"""Adding a user's own format to the registry."""

import re

from gizquant_jax._formats import registry
from gizquant_jax._formats.base import Format
from gizquant_jax._formats.builtin import ALIASES, BUILT_IN
from gizquant_jax.errors import GizquantError


def register_format(format: Format) -> None:
    """Make a format of your own known by its name, to files, `jax.export` and `summary`.

    A program that loads its weights has to register it too. Registering a name again replaces the
    earlier format, as when a notebook's cell is run twice.

    Args:
        format: A frozen dataclass that subclasses `formats.ScalarFormat` or `Format`, with its
            default options. Each field is an option that files record: a bool, a number, a word in
            lower case, or None. Its `scale_specs` may name "scales", "offsets", "zero_points" and
            "tensor_scale".

    Raises:
        GizquantError: For the name of a built-in format, or a format that a file could not record.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Signs(gq.formats.ScalarFormat):
        ...     name, bits = "signs", 1
        ...     scale_specs = {"scales": gq.formats.ScaleSpec(jnp.float32, 0)}
        ...     def table(self, codebook):
        ...         return jnp.array([-1.0, 1.0])
        ...     def fit_scales(self, values, fixed_leaves, importance):
        ...         return {"scales": jnp.abs(values).mean(axis=1, keepdims=True)}
        ...     def nearest_codes(self, values, factors, codebook, threshold):
        ...         return (values > 0).astype(jnp.uint32)
        >>> gq.register_format(Signs())
        >>> gq.save("signs.safetensors", {"w": gq.encode(jnp.ones((16, 128)), "signs")})
        >>> gq.load("signs.safetensors")["w"]
        Quantized(signs, float32[16, 128], 1.250 bits a weight, 320 bytes)
    """
    if not isinstance(format, Format):
        raise GizquantError(f"register an instance of a `Format`, as in MyFormat(), not {format!r}")
    _check_name(format)
    _check_options(format)
    _check_leaves(format)
    registry.register_for_export(format.weight_type)  # type: ignore[arg-type]
    registry.FORMATS[format.name] = format


def _check_name(scheme: Format) -> None:
    name = scheme.name
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise GizquantError(f"a format's name is a word of a-z, 0-9 and _, not {name!r}")
    if name in ALIASES or name in {known.name for known in BUILT_IN} or name in ("dense", "keep"):
        raise GizquantError(f"the name {name!r} is built in; give your format another")
    if scheme.id is not None:
        raise GizquantError(f"numbers are for gizml:quant's formats; set {name}'s `id` to None")


def _check_options(scheme: Format) -> None:
    # A subclass that is not decorated itself would leave its own fields out.
    parameters = vars(type(scheme)).get("__dataclass_params__")
    if not (parameters and parameters.frozen and parameters.eq):
        raise GizquantError(
            f"decorate {type(scheme).__name__} with `@dataclasses.dataclass(frozen=True)`"
        )
    options = registry.options_of(scheme)
    for name, value in options.items():
        if registry.option_value(str(value).lower()) != value or ":" in str(value):
            raise GizquantError(
                f"a file cannot record {scheme.name}'s option {name}={value!r}; an option is a "
                "bool, a number, a word in lower case, or None"
            )
    registry.with_options(scheme, options)  # Their annotations have to admit them.


def _check_leaves(scheme: Format) -> None:
    allowed = scheme.weight_type.leaf_names()
    if unknown := sorted(scheme.leaf_specs(0, 0).keys() - set(allowed)):
        raise GizquantError(
            f"{scheme.name}'s weight has no place for {unknown}; name its leaves from {allowed}"
        )
