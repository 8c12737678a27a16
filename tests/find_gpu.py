"""Name the GPU that `make gpu-check` will use, or say why there is none."""

import sys

if __name__ == "__main__":
    try:
        import xpgrad as xg

        device = xg.zeros(1, device="cuda").device
    except (ImportError, RuntimeError) as error:
        sys.exit(f"No GPU is available to this Python, so nothing was checked. {error}")

    import cupy

    gpu = cupy.cuda.runtime.getDeviceProperties(int(device.handle))["name"].decode()
    print(f"Checking {device}: {gpu}, with CuPy {cupy.__version__}")
