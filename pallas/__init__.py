"""Pallas kernels for TPUs and for NVIDIA GPUs. `dispatch` decides when they run."""
