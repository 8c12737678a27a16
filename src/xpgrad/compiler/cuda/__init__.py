"""Programs for an NVIDIA GPU: fused groups become kernels, and the whole one CUDA graph."""
