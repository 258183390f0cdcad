"""Operations on one weight, under `jit`, `vmap`, `grad` and meshes."""

from gizquant_jax._ops import operators as operators  # Whoever can make a weight gets `@`.
