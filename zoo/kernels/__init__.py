"""CPU kernels on plain tensors, written in Python and compiled by LLVM at run time."""
