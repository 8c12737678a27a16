"""The Array API functions on tensors, with `linalg`, `fft`, `random` and `special`."""
