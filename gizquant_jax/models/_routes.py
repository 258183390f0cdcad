"""Which code runs a checkpoint: the built-in decoder if it can, and otherwise transformers' own."""

from gizquant_jax._io import experts, manifest
from gizquant_jax._io.checkpoint import Checkpoint
from gizquant_jax.errors import GizquantError
from gizquant_jax.models import _decoder, _hf_config, _tensor_names
from gizquant_jax.models._config import Config, TransformersConfig
from gizquant_jax.models._protocol import Decoder
from gizquant_jax.models._settings import NotBuiltInError
from gizquant_jax.models._tensor_names import Roles
from gizquant_jax.torch import _extra


def _not_built_in(checkpoint: Checkpoint) -> NotBuiltInError | None:
    """The setting that the built-in decoder lacks, if it is one that transformers may have."""
    if manifest.gguf_architecture(checkpoint) is not None:
        return None
    try:
        _hf_config.read(checkpoint.config)
    except NotBuiltInError as error:
        return error
    except GizquantError:
        return None  # The built-in decoder's reader will say it again.
    return None


def needs_transformers(checkpoint: Checkpoint) -> bool:
    return _not_built_in(checkpoint) is not None


def stacked(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with its experts stacked, as `roles_of` needs it."""
    return experts.stacked(checkpoint, of_any_model=needs_transformers(checkpoint))


def roles_of(checkpoint: Checkpoint) -> Roles:
    if (obstacle := _not_built_in(checkpoint)) is None:
        return _tensor_names.roles_of(checkpoint)
    if _extra.missing():
        raise GizquantError(f"{obstacle.cause}; to run it through transformers, {_extra.INSTALL}")
    from gizquant_jax.models._transformers import roles

    return roles.roles_of(checkpoint)


def decoder_of(config: Config | TransformersConfig) -> Decoder:
    return _decoder.built_in(config) if isinstance(config, Config) else config.decoder
