"""Prediction with trees: their memory layout, the SIMD and scalar kernels, and `Forest`, which calls them."""
