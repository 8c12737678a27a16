"""Programs for the CPU: generated loops and the adapter's C kernels, replayed by one C call."""
