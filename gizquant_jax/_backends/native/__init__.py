"""The optional C++ kernels for CPUs, which XLA calls through its foreign function interface."""
