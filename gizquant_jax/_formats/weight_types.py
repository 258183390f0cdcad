"""The pytree of each family of formats. A format's `leaf_specs` give its leaves' shapes.

Exported programs and orbax checkpoints hold these names, and these leaves in this order, so no
line here may change. A new format takes `quantized.GroupedWeight` if its leaves fit there.
"""

from jax import Array

from gizquant_jax._formats.quantized import Quantized, weight_class


def _weight_type(name: str, *leaves: str) -> type[Quantized]:
    """A subclass of `Quantized` with these leaves besides its codes, each None by default."""
    fields = {"__annotations__": dict.fromkeys(leaves, Array | None), **dict.fromkeys(leaves)}
    names = {"__module__": __name__, "serialized_name": f"gizquant_jax.{name}"}
    return weight_class(type(name, (Quantized,), fields | names))


CodebookWeight = _weight_type("CodebookWeight", "scales", "codebook")
F8Weight = _weight_type("F8Weight", "scales")
HalfWeight = _weight_type("HalfWeight")
W4Weight = _weight_type("W4Weight", "groups", "scale", "codebook", "correction")
Int8Weight = _weight_type("Int8Weight", "scale")
GGMLWeight = _weight_type("GGMLWeight", "scales", "mins", "subs")
IntegerWeight = _weight_type("IntegerWeight", "scales", "zero_points")
TrellisWeight = _weight_type("TrellisWeight", "row_scales", "column_scales")
