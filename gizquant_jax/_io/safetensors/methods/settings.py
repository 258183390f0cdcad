"""The settings by which a config.json, or a file beside it, announces quantized weights."""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

from gizquant_jax._io.checkpoint import (
    CONFIG,
    QUANTIZATION_FILES,
    announcing_keys,
    read_config,
    sections_of,
)
from gizquant_jax.errors import GizquantError

KEY = "quantization_config"
METHOD = "quant_method"

_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_METHOD_SYNONYMS = {
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "compressed_tensors": "compressed-tensors",
    "mlx": "MLX",
    **dict.fromkeys(("modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8"), "modelopt"),
    "sparseml": "compressed-tensors",
}
_MUST_AGREE = ("checkpoint_format", "format", "packing_format", "quant_algo")
"""What no shape would show to be wrong."""
_CHANGES_THE_MODEL = re.compile(r"rotat|hadamard|transform(?!ers)|spars|adapter|planar|is_marlin")
"""Other unknown keys pass: writers use countless ones for their recipes, which change no layer."""

_Result = TypeVar("_Result")


def is_size(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 < value < 1 << 31


def unsupported(what: str, remedy: str = "") -> GizquantError:
    remedy = remedy or "use the float checkpoint that it was made from"
    return GizquantError(f"{what} is not supported; {remedy}")


def disagreement(what: str) -> GizquantError:
    return GizquantError(f"{what}; download the weights again, together with their config")


@dataclasses.dataclass(frozen=True)
class Settings:
    """A part of a config, whose values are checked as they are read. Null means absent."""

    values: Mapping[str, Any]

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Settings":
        return cls(config.get(KEY) or {})

    @property
    def method(self) -> Any:
        return self.get(METHOD)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def describe(self, *keys: str) -> str:
        return " and ".join(f"{key}={json.dumps(self.get(key))}" for key in keys)

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        """A value that has to be among some. The case of text does not count."""
        value = self.get(key, default)
        for option in allowed:
            if type(value) is type(option) and str(value).lower() == str(option).lower():
                return option
        options = ", ".join(json.dumps(option) for option in allowed)
        raise GizquantError(
            f"{self.describe(key)} is not supported, only {options}; "
            "use the float checkpoint that it was made from"
        )

    def group_size(self, default: int | None = None) -> int | None:
        """The inputs that share a scale, or None for all of a row."""
        size = self.get("group_size", default)
        if size != -1 and not is_size(size):
            raise GizquantError(f"{self.describe('group_size')} is no size; mend the config")
        return None if size == -1 else size

    def block(self, key: str) -> tuple[int, int]:
        """The outputs and the inputs that share a scale."""
        match self.get(key):
            case [outputs, inputs] if is_size(outputs) and is_size(inputs):
                return outputs, inputs
        raise GizquantError(f"{self.describe(key)} is not two sizes; mend the config")

    def section(self, key: str) -> "Settings":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise unsupported(self.describe(key))
        return Settings(values)

    def updated(self, overrides: Mapping[str, Any]) -> "Settings":
        return Settings({**self.values, **overrides})

    def refuse_extensions(self, understood: Collection[str] = ()) -> None:
        """Refuse what is applied besides the quantized weights, such as a rotation."""
        for key, value in self.values.items():
            if value and key not in understood and _CHANGES_THE_MODEL.search(key):
                raise unsupported(f"the config's {key}")


def first_that_fits(candidates: Iterable[Settings], read: Callable[[Settings], _Result]) -> _Result:
    """Read a layer with the first settings that its tensors bear out, or fail as the first do.

    Configs name layers by class, or as the writer's model did, so a name may not tell its settings.
    """
    errors = []
    for settings in candidates:
        try:
            return read(settings)
        except GizquantError as error:
            errors.append(error)
    raise errors[0]


def _normalized(values: Any, key: str, parts: Collection[str]) -> dict[str, Any]:
    """Settings with today's keys, and with the method that their writer took for granted."""
    if not isinstance(values, dict):
        return {METHOD: repr(values)}
    for wrapper in ("quantization", KEY):  # ModelOpt's, and early compressed-tensors'.
        if isinstance(values.get(wrapper), dict):
            values = values | values[wrapper]
    settings = {
        _SYNONYMS.get(name, name): value for name, value in values.items() if value is not None
    }
    method = str(settings.get(METHOD, "")).lower() or _implied_method(settings, key, parts)
    return settings | {METHOD: _METHOD_SYNONYMS.get(method, method)}


def _implied_method(settings: Mapping[str, Any], key: str, parts: Collection[str]) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in settings or "kv_cache_quant_algo" in settings:
        return "modelopt"
    if key == "compression_config":
        return "compressed-tensors"
    if "bits" not in settings:
        return f"the unnamed method of its {key}"
    if key == "quantization" or "qweight" not in parts:
        return "MLX"
    return "awq" if "zero_point" in settings or "version" in settings else "gptq"


def _in_config(config: dict[str, Any], parts: Collection[str]) -> dict[str, dict[str, Any]]:
    """The settings of the whole model, or else those of each of its parts."""
    found = {}
    for name, section in sections_of(config).items():
        if keys := announcing_keys(section):
            found[name or CONFIG] = _normalized(section[keys[0]], keys[0], parts)
    return {CONFIG: found[CONFIG]} if CONFIG in found else found


def _merged(sources: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The settings of several sources. Of two values the first counts, as in transformers."""
    merged: dict[str, Any] = {}
    for source, settings in sources.items():
        for key in _MUST_AGREE:
            if len({str(each[key]).lower() for each in (merged, settings) if key in each}) > 1:
                raise GizquantError(
                    f"{source} says {key}={settings[key]!r}, but {next(iter(sources))} says "
                    f"{merged[key]!r}; mend the one that is wrong"
                )
        merged = {**settings, **merged}
    return merged


def gathered(sidecar_files: Sequence[Path], tensors: Iterable[str]) -> dict[str, Any]:
    """The config.json, with all that any file says of the tensors' quantization under `KEY`."""
    config = read_config(sidecar_files)
    parts = {name.rpartition(".")[2] for name in tensors}
    sources = _in_config(config, parts)
    for name, telltale in QUANTIZATION_FILES.items():
        # Without the tensors it is stale: a float model may have inherited it.
        if telltale in parts and (values := read_config(sidecar_files, name)):
            sources[name] = _normalized(values, name, parts)
    return {**config, KEY: _merged(sources)}
