BIN := .venv/bin
INSTALLED := .venv/.installed
EXTRAS := cpu openvino serve ray train dev
# uv finds or downloads the Python in .python-version. Any python3 can install uv itself.
UV := $(or $(shell command -v uv),build/uv/bin/uv)
GPU_EXTRA := gpu
GPU_WHEELS := $(wildcard build/gpu-wheels/*.whl)

# uv compiles no bytecode, so let Python cache what is imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup lock demo test check-gpu gpu-wheels test-gpu bench-gpu lint

build/uv/bin/uv:
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet uv

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.lock .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python .venv -r requirements.lock -e .
	touch $@

lock: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.12 --upgrade --no-annotate \
		--custom-compile-command "make lock" $(EXTRAS:%=--extra %) pyproject.toml -o requirements.lock

demo: setup
	$(BIN)/mmedge demo

# Tracing is single-threaded, hence two workers. xdist's default order, by test count, would leave
# the files with a few slow tests until last.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# It runs in .venv-gpu, or with PYTHON=python in your own environment, which it does not change.
check-gpu:
	@$(or $(PYTHON),python3) tools/check_gpu.py --detect
	@$(MAKE) --silent $(if $(PYTHON),build/gpu-site/.installed,.venv-gpu/.installed)
	PYTHONPATH=$(if $(PYTHON),$(CURDIR)/build/gpu-site:)$$PYTHONPATH \
		$(or $(PYTHON),.venv-gpu/bin/python) tools/check_gpu.py $(OPTIONS)

.venv-gpu/.installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear .venv-gpu
	$(UV) pip install --quiet --python .venv-gpu -e ".[$(GPU_EXTRA),train,test]"
	touch $@

build/gpu-site/.installed: $(GPU_WHEELS)
	rm -rf $(@D) && mkdir -p $(@D)
	$(if $^,$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $(@D) $^)
	touch $@

gpu-wheels: setup
	$(BIN)/python tools/gather_gpu_wheels.py $(OPTIONS)

# With PYTEST="python -m pytest", it runs in an existing environment, such as a Jetson's.
test-gpu: $(if $(PYTEST),,setup)
	$(or $(PYTEST),$(BIN)/pytest) -m gpu -x

# The same with BENCH=python. OPTIONS="--help" lists its options.
bench-gpu: $(if $(BENCH),,setup)
	$(or $(BENCH),$(BIN)/python) -m benchmarks.gpu.speed $(OPTIONS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
