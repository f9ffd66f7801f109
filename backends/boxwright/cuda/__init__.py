"""A batch on an NVIDIA GPU. Each kernel has its reference in `boxwright.cpu`."""
