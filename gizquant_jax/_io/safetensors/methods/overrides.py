"""Settings that vary by layer, in the configs of GPTQModel and auto-round."""

from collections.abc import Callable, Iterator

from gizquant_jax._io.checkpoint import Entry
from gizquant_jax._io.safetensors.methods.layers import Layer
from gizquant_jax._io.safetensors.methods.patterns import Patterns
from gizquant_jax._io.safetensors.methods.settings import Settings, first_that_fits


def layer_reader(
    settings: Settings, read: Callable[[Layer, Settings], Entry]
) -> Callable[[Layer], Entry]:
    """Reads a layer with the settings that its name has, or else with any that the config has."""
    dynamic, extra = settings.section("dynamic"), settings.section("extra_config")
    # A pattern with "-:" names layers that stay dense, which their tensors tell anyway.
    keys = [key for key in dynamic.values if not key.startswith("-:")]
    patterns = Patterns(keys, prefix="+:")

    def candidates() -> Iterator[Settings]:
        yield settings
        yield from (settings.updated(dynamic.section(key).values) for key in keys)
        yield from (settings.updated(extra.section(key).values) for key in extra.values)

    def read_layer(layer: Layer) -> Entry:
        if layer.name in extra.values:
            return read(layer, settings.updated(extra.section(layer.name).values))
        for key in patterns.matching(layer.name):
            return read(layer, settings.updated(dynamic.section(key).values))
        return first_that_fits(candidates(), lambda candidate: read(layer, candidate))

    return read_layer
