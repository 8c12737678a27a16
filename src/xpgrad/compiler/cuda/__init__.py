"""The CUDA back end: fused groups become kernels, and a whole program becomes one CUDA graph.

Start with `program.py`. `printer.py` writes the kernels, and `launches.py` launches them.
"""
