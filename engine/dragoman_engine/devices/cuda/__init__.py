"""The CUDA device: cuBLAS through PyTorch, paged attention in Triton, and CUDA graphs."""
