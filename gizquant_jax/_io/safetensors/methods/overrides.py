"""Settings that vary by layer, in the configs of GPTQModel and auto-round."""

from collections.abc import Callable, Iterator

from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods.layers import Layer
from gizquant_jax._io.safetensors.methods.settings import Settings, first_that_fits, matches

_AUTO_ROUND_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "gemm",
}


def auto_round_layout(settings: Settings) -> str:
    """The name that GPTQ or AWQ has for the layout of auto-round's layers."""
    settings.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    return _AUTO_ROUND_LAYOUTS[settings.choice("packing_format", _AUTO_ROUND_LAYOUTS)]


def read_layer(settings: Settings, read: Callable[[Layer, Settings], Entry], layer: Layer) -> Entry:
    """Read a layer with the settings that its name has, or else with any that the config has."""
    dynamic, extra = settings.section("dynamic"), settings.section("extra_config")
    if layer.name in extra.values:
        return read(layer, settings.updated(extra.section(layer.name).values))
    # A pattern with "-:" names layers that stay dense, which their tensors tell anyway.
    patterns = [key for key in dynamic.values if not key.startswith("-:")]
    for pattern in patterns:
        if matches(pattern.removeprefix("+:"), layer.name):
            return read(layer, settings.updated(dynamic.section(pattern).values))

    def candidates() -> Iterator[Settings]:
        yield settings
        yield from (settings.updated(dynamic.section(key).values) for key in patterns)
        yield from (settings.updated(extra.section(key).values) for key in extra.values)

    return first_that_fits(candidates(), lambda candidate: read(layer, candidate))
