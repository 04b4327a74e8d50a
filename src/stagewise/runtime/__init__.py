"""What Numba lacks: separately compiled kernels, structs, vectors and atomics."""
