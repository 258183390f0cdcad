"""Language models, built in or transformers', which reach packed weights only through `fuse`."""

from gizquant_jax.models._answers import Generation
from gizquant_jax.models._evaluation import Scores, evaluate
from gizquant_jax.models._generation import generate
from gizquant_jax.models._model import Model, load

__all__ = ["Generation", "Model", "Scores", "evaluate", "generate", "load"]
