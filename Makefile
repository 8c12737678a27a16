PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each process has one core, on which OpenMP's and OpenBLAS's threads would only wait for each other.
PARALLEL := --numprocesses logical --maxprocesses 4
PYTEST_IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q $(PARALLEL)
KERNEL_TESTS := -m pytest -q $(PARALLEL) tests/adapters/test_kernels.py tests/adapters/test_decoding.py \
	tests/adapters/test_bfloat16_products.py tests/quantization/test_products.py \
	$(addprefix tests/compiler/cpu/test_generated.py::, \
	test_layers_need_no_python test_reductions_over_every_choice_of_axes_in_several_parts \
	test_an_epilogue_follows_winograd_through_groups_planes_and_its_fallback)

.PHONY: demo test test-portable lint asan vector-widths compile-check wheel-check bench bench-distributed pretrained-check cuda-check mpi-check gpu-check browser-check picture
.PHONY: mpi-hosts-check serve-check lapack-check cc-check newest-check oldest-check

demo: $(VENV)/.examples
	@$(BIN)/python examples/digits.py

test: $(VENV)/.test
	$(PYTEST_IN_PARALLEL)

# The parts that have C kernels, as they run on a machine without a compiler.
test-portable: $(VENV)/.test
	XPGRAD_NATIVE=0 $(PYTEST_IN_PARALLEL) tests/nn tests/ops tests/optim tests/test_training.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs GCC on Linux. Python itself is not instrumented, so the runtime is preloaded.
asan: $(VENV)/.test
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0 \
	CC=gcc XPGRAD_NATIVE=1 XPGRAD_CFLAGS="-g -O1 -fsanitize=address" \
	$(BIN)/python $(KERNEL_TESTS) tests/compiler/loops --capture=sys

# On x86-64, also the kernels that CPUs with 256-bit and 128-bit vectors would get.
vector-widths: $(VENV)/.test
ifeq ($(shell uname -m),x86_64)
	XPGRAD_NATIVE=1 XPGRAD_CFLAGS=-mno-avx512f $(BIN)/python $(KERNEL_TESTS)
	XPGRAD_NATIVE=1 XPGRAD_CFLAGS=-mno-avx $(BIN)/python $(KERNEL_TESTS)
endif

# Compiled programs against eager code, on the whole op table and on more random programs.
compile-check: $(VENV)/.test
	XPGRAD_EXHAUSTIVE=1 $(PYTEST_IN_PARALLEL) tests/compiler/cpu/test_generated.py tests/compiler/frontend/test_compile.py tests/compiler/loops

# The linear algebra, with random signs, bases and orders wherever LAPACK has a choice.
lapack-check: $(VENV)/.test
	$(PYTEST_IN_PARALLEL) --other-lapack tests/dropin tests/ops tests/clients tests/test_docs.py \
		--ignore tests/ops/special $(addprefix --ignore tests/dropin/scipy/, test_shortcuts.py \
		solvers/test_integrals.py solvers/test_odes.py solvers/test_roots_and_minima.py)

# With nothing on the PATH, the compiler of the `cc` extra builds the kernels. It also links them
# for macOS, Windows and Linux on ARM.
cc-check: $(VENV)/.cc-check
	PATH=/nonexistent CC= XPGRAD_NATIVE=1 $(BIN)/python $(KERNEL_TESTS) tests/adapters/wheel_compiler.py

# The tests that depend most on the versions of Python, NumPy and SciPy, in a fresh environment.
# They need no PyTorch. Choose the Python as in `make newest-check PYTHON=python3.15`.
oldest-check: VERSIONS = $$($(VENV)/$@/bin/python .ci/oldest.py)
newest-check oldest-check:
	$(PYTHON) -m venv --clear $(VENV)/$@
	$(VENV)/$@/bin/python -m pip install --quiet --editable ".[versions-check]" $(VERSIONS)
	OMP_NUM_THREADS=1 $(VENV)/$@/bin/python -m pytest -q $(PARALLEL) \
		tests/dropin tests/compiler/frontend tests/compiler/loops tests/data/test_workers.py tests/data/test_resuming.py

wheel-check: $(VENV)/.lint
	bash .ci/wheel-check $(BIN)/python

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/compiled.py
	$(BIN)/python benchmarks/autocast.py
	$(BIN)/python benchmarks/lengths.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/kernels.py
	$(BIN)/python benchmarks/simulations.py
	$(BIN)/python benchmarks/odes.py
	$(BIN)/python benchmarks/pretrained.py
	$(BIN)/python benchmarks/quantized.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/serving.py

bench-distributed: $(VENV)/.mpi-check
	$(BIN)/python benchmarks/distributed.py
	$(BIN)/python benchmarks/tables.py

# Downloads ResNet-18 and distilgpt2 (400 MB) from the Hugging Face hub.
pretrained-check: $(VENV)/.test
	$(BIN)/python -m pytest -q tests/examples/published.py

# Needs g++ 12 or newer on Linux, and no GPU. Real CuPy runs on a stub driver.
cuda-check: $(VENV)/.cuda-check
	$(PYTEST_IN_PARALLEL) --dist worksteal --device emulated tests/cuda tests/ops/test_table.py tests/test_training.py
	$(PYTEST_IN_PARALLEL) --device stub tests/real_cupy tests/cuda_extras.py

# Starts 2 and 3 ranks on loopback, with PyPI's MPICH.
mpi-check: $(VENV)/.mpi-check
	$(BIN)/python -m pytest -q tests/distributed/launches.py

# The same on two hosts, which are network namespaces. It needs root. See the script for Open MPI.
mpi-hosts-check: $(VENV)/.mpi-check
	tests/distributed/two_hosts.sh $(abspath $(BIN))/python

# Starts servers on loopback, and talks to them with Triton's client.
serve-check: $(VENV)/.serve-check
	$(BIN)/python -m pytest -q tests/serving/on_loopback.py

# Clicks through saved pictures and JupyterLab. Needs Chromium or Chrome, and Firefox, on the PATH
# or as CHROMIUM=path and FIREFOX=path.
browser-check: $(VENV)/.browser-check
	$(BIN)/python -m pytest -q tests/viz/in_browser.py

picture: $(VENV)/.viz
	$(BIN)/python examples/picture.py docs/graph.svg

# Uses the active Python, and changes nothing in it. PARTS="self-test training" runs only those.
gpu-check:
	@$(PYTHON) tests/gpu_check.py $(PARTS)

.PHONY: notebooks docs

notebooks: $(VENV)/.notebooks
	$(BIN)/python -m jupyterlab notebooks

# In an environment of its own, the notebooks meet the package as a student installs it.
docs: | $(BIN)/python
	$(BIN)/python -m venv $(VENV)/docs
	$(VENV)/docs/bin/python -m pip install --quiet ".[docs]"
	rm -rf site jupyter_execute docs/notebooks docs/reference
	$(VENV)/docs/bin/python -m pytest -q tests/notebooks/execution.py
	$(VENV)/docs/bin/python -m sphinx --quiet --fail-on-warning docs site
	@echo "The manual is at site/index.html"

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("xpgrad needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.bench $(VENV)/.cc-check $(VENV)/.examples $(VENV)/.test $(VENV)/.lint $(VENV)/.cuda-check $(VENV)/.mpi-check $(VENV)/.notebooks $(VENV)/.browser-check $(VENV)/.serve-check $(VENV)/.viz: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
