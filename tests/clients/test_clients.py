"""Run `cases.py` with SciPy's support for the standard switched on."""

import os
import subprocess
import sys
from pathlib import Path


def test_gradients_flow_through_other_libraries():
    command = [sys.executable, Path(__file__).with_name("cases.py")]
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.stdout.endswith("all right\n"), run.stdout + run.stderr
