"""The `cpu` back end: C++ kernels behind a plain C interface."""
