"""Our CUDA kernels, each beside the module that launches it."""
