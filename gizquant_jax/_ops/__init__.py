"""Operations on one weight, under `jit`, `vmap`, `grad` and meshes."""
