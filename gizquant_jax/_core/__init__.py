"""What knows nothing of formats. This file stays empty, so that `--help` imports no JAX."""
