"""Reading a model's settings with their types checked, and knowing which were never read."""

from collections.abc import Mapping
from typing import Any

from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax.errors import GizquantError

_LARGEST_FLOAT = 3e38


class NotBuiltInError(GizquantError):
    """A setting that the built-in decoders lack, and that transformers' own code may have."""

    def __init__(self, setting: str) -> None:
        self.cause = f"{setting} is not supported by the built-in GPT-2 and Llama-family decoders"
        super().__init__(f"{self.cause}; use `gizquant_jax.fuse` with your own model code")


def gguf_values(checkpoint: Checkpoint) -> dict[str, Any]:
    """A checkpoint's GGUF keys, without their types."""
    return {key: value for key, (_, value) in checkpoint.gguf_keys.items()}


class Settings:
    """The keys of a config.json or of a GGUF file. A null value counts as an absent one."""

    def __init__(
        self,
        values: Mapping[str, Any],
        prefix: str = "",
        spellings: Mapping[str, str] | None = None,
    ) -> None:
        """In messages, `prefix` goes before a key, which may have another of the `spellings`."""
        self._spellings = spellings or {}
        self._values = values
        self._prefix = prefix
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 1 << 31:
            raise self.invalid(key, "a whole number above 0")
        return value

    def number(self, key: str, default: float | None = None, *, above: float = 0) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not above < value < _LARGEST_FLOAT:
            raise self.invalid(key, f"a number above {above}")
        return float(value)

    def epsilon(self, key: str, default: float) -> float:
        return 0.0 if self.get(key) == 0 else self.number(key, default)

    def flag(self, key: str, default: bool) -> bool:
        """A null is false here, as it is to the code that tests it in transformers."""
        value = self.get(key, default and key not in self._values)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def require(self, key: str, *supported: Any) -> None:
        """Refuse any other value. The key may be absent."""
        if self.get(key) not in (None, *supported):
            raise self.unsupported(key)

    def unread(self) -> list[str]:
        present = (key for key, value in self._values.items() if value is not None)
        return [key for key in present if key not in self._read]

    def name_of(self, key: str) -> str:
        return self._prefix + self._spellings.get(key, key)

    def describe(self, key: str) -> str:
        return f"{self.name_of(key)} = {self._values.get(key)!r:.200}"

    def invalid(self, key: str, expected: str) -> GizquantError:
        if self._values.get(key) is None:
            return GizquantError(f"the model's settings lack {self.name_of(key)}; add it")
        return GizquantError(f"{self.describe(key)} is not {expected}; correct it")

    def unsupported(self, key: str) -> GizquantError:
        return NotBuiltInError(self.describe(key))
