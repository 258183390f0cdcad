"""What a model was opened with besides its weights, kept so that it can be saved."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gizquant_jax._io.checkpoint import Checkpoint, Entry, GGUFKeys
from gizquant_jax.models._config import Config, TransformersConfig
from gizquant_jax.models._gguf_config import ROPE_DIVISORS
from gizquant_jax.models._tensor_names import Roles
from gizquant_jax.models._tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """It is all in memory, since the files may be gone or replaced when the model is saved."""

    config: Config | TransformersConfig
    tokenizer: Tokenizer | None
    names: dict[str, str]
    """The checkpoint's name for each part."""
    dtypes: dict[str, np.dtype]
    """The dtype in which each part was stored."""
    formats: dict[str, str]
    """The format of each part that was packed."""
    sidecars: dict[str, bytes]
    """The contents of the config, tokenizer and licence files, by name."""
    gguf_keys: GGUFKeys
    rope_divisors: np.ndarray | None
    stacks: frozenset[str]
    ignored: tuple[str, ...]
    """As in `Checkpoint` and in `Roles`."""

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        roles: Roles,
        config: Config | TransformersConfig,
        tokenizer: Tokenizer | None = None,
        tokenizer_file: Path | None = None,
    ) -> "Origin":
        """A `tokenizer_file` takes the place of the checkpoint's own tokenizer.json."""
        sidecars = {file.name: file.read_bytes() for file in checkpoint.sidecar_files}
        if tokenizer_file is not None:
            sidecars["tokenizer.json"] = tokenizer_file.read_bytes()
        entries = {part: checkpoint.entries[name] for part, name in roles.names.items()}
        divisors = checkpoint.entries.get(ROPE_DIVISORS)
        return cls(
            config=config,
            tokenizer=tokenizer,
            names=roles.names,
            dtypes={part: np.dtype(entry.spec.dtype) for part, entry in entries.items()},
            formats=formats_of(entries),
            sidecars=sidecars,
            gguf_keys=checkpoint.gguf_keys,
            rope_divisors=None if divisors is None else divisors.read(),
            stacks=checkpoint.stacks,
            ignored=roles.ignored,
        )

    def restored(self, folder: Path) -> Checkpoint:
        """A checkpoint without weights, whose sidecar files are written to an empty folder."""
        for name, contents in self.sidecars.items():
            (folder / name).write_bytes(contents)
        files = tuple(folder / name for name in self.sidecars)
        return Checkpoint({}, sidecar_files=files, gguf_keys=self.gguf_keys)


def formats_of(entries: Mapping[str, Entry]) -> dict[str, str]:
    return {name: entry.packed_spec.format for name, entry in entries.items() if entry.packed}
