"""The CPU device: kernels in a Python DSL, JIT-compiled at start-up by llvmlite's LLVM."""
