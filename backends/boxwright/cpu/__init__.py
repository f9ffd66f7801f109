"""A batch on the CPU, and the readable reference for each GPU kernel."""
