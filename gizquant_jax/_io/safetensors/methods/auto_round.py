"""Which of GPTQ's and AWQ's layouts an auto-round checkpoint has."""

import re

from gizquant_jax._io.safetensors.methods.settings import Settings, unsupported

_LAYOUTS = {
    **dict.fromkeys(("auto_round", "gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto", "auto_gptq", "gptq"), "gptq"),
    **dict.fromkeys(("auto_awq", "awq"), "gemm"),
}
_KERNEL = re.compile(r":(exllamav2|triton(v2)?|cuda|gemm)$")
"""Older releases end the layout's name with a kernel's, which changes no tensor."""


def layout(settings: Settings) -> str:
    """The name that GPTQ or AWQ has for the layout."""
    settings.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    # Until April 2025 the key was `backend`, which has named only a kernel since.
    key = "packing_format" if settings.get("packing_format") else "backend"
    name = _KERNEL.sub("", str(settings.get(key, "auto")).lower()).removeprefix("auto_round:")
    if name not in _LAYOUTS:
        raise unsupported(settings.describe(key))
    is_old_v2 = key == "backend" and _LAYOUTS[name] == "gptq_v2"
    if is_old_v2 and (name == "gptqmodel" or settings.get("bits") == 3):
        raise unsupported(  # Some of those releases packed these as version 1.
            f"{settings.describe(key, 'bits')}, which leave its zero points in doubt,",
            "add the packing_format to its config",
        )
    return _LAYOUTS[name]
