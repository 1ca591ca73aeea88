"""The ops on CuPy arrays: cuBLAS products and fused kernels, replayed as graphs."""
