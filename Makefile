# Every target first sets up what it needs, in .venv.
PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
BUILD := build/editable
packages = "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')"
STRICT := $(CURDIR)/build/strict_plugin.so
PYTEST = $(BIN)/python -m pytest -n $(JOBS) -m 'not full'
# Much of the tests' time is XLA's optimisation of machine code. Its older emitters are faster
# again, but round float8 wrongly.
UNOPTIMISED := --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
  --xla_cpu_parallel_codegen_split_count=1
OLDER_EMITTERS := --xla_cpu_use_fusion_emitters=false
# `make test` compiles these as users' programs are. `make test-full` does so on the default plugin.
OPTIMISED_TESTS = $(file < tests/core.txt) tests/capture/test_compile.py
CXX_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')
# The slowest come first. Each tidy-* is a group of sources in CMakeLists.txt.
SLOW_LINTS := tidy-torch mypy $(addprefix tidy-,ops execution strict-plugin trace runtime \
  bounds graph hlo pjrt base)

export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

.PHONY: build strict-plugin demo pretrained test test-strict test-full test-tpu-compiler \
  test-torch-range test-libraries test-sanitized test-threads conformance zoo lint mypy format bench bench-quick clean

build: .venv/.installed
	cmake --build $(BUILD)
	cmake --install $(BUILD) --prefix $(call packages,.venv)

# A plugin for tests that is as strict as a TPU.
strict-plugin: .venv/.build
	test -f build/strict/build.ninja || \
	  cmake -S tests/strict_plugin -B build/strict -G Ninja -DPython_EXECUTABLE=$(BIN)/python
	cmake --build build/strict

demo: build
	$(BIN)/python examples/demo.py

# Fine-tunes ResNet-50 and generates with GPT-2, on the device and on the CPU.
pretrained: build .venv/.dev
	$(BIN)/python examples/pretrained.py

# With ARGS it runs only on the default plugin, and optimised.
test: build strict-plugin .venv/.dev $(if $(ARGS),,test-strict)
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PYTEST) $(strip $(OPTIMISED_TESTS))
	XLA_FLAGS='$(UNOPTIMISED) $(OLDER_EMITTERS)' $(PYTEST) $(addprefix --ignore=,$(OPTIMISED_TESTS))
endif

# The core tests on the TPU's code path.
test-strict: build strict-plugin .venv/.dev
	XLA_FLAGS='$(UNOPTIMISED)' TORCH_TPU_PLATFORM=$(STRICT) $(PYTEST) @tests/core.txt $(ARGS)

# The tests that need libtpu, for those who can install it. It fails without.
test-tpu-compiler: build strict-plugin .venv/.dev
	$(BIN)/python -m pip install --quiet -r requirements/tpu.txt
	$(BIN)/python -m pytest -n $(JOBS) -m libtpu --require-libtpu $(ARGS)

# Adds what takes too long for every change: full-size models, and wheel builds.
test-full: test-strict
	$(BIN)/python -m pytest -n $(JOBS) $(ARGS)

# Installs beside the oldest and the newest supported torch, and runs the core tests on each.
test-torch-range: build strict-plugin .venv/.dev
	XLA_FLAGS='$(UNOPTIMISED)' $(BIN)/python -m pytest tests/project/test_packaging.py $(ARGS)

# torchvision is built for one release of torch, and so has an environment of its own.
LIBRARIES := build/libraries
$(LIBRARIES)/.installed: requirements/libraries.txt
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@

test-libraries: strict-plugin $(LIBRARIES)/.installed
	$(LIBRARIES)/bin/python -m pip install --quiet --no-build-isolation --no-deps -e . \
	  -C build-dir=$(LIBRARIES)/cmake
	$(LIBRARIES)/bin/python -m pytest -n $(JOBS) tests/libraries tests/layouts $(ARGS)
	PYTHONPATH=tests $(LIBRARIES)/bin/python -m zoo --jobs $(JOBS) --detectors

# An environment in folder $(1) sees the packages of .venv, and holds a build with the option $(2).
define install_instrumented
	$(BIN)/python -m venv --without-pip $(1)
	echo $(call packages,.venv) > $(call packages,$(1))/shared.pth
	$(1)/bin/python -m pip install --quiet --no-build-isolation --no-deps --ignore-installed . \
	  -C build-dir=$(1)/cmake -C cmake.define.$(2)=ON -C install.strip=false
endef
# The sanitizers do not see into XLA's machine code, and slow down its optimisation.
with_sanitizer = XLA_FLAGS='$(UNOPTIMISED)' \
  LD_PRELOAD="$$($(CXX) -print-file-name=$(1)) $$($(CXX) -print-file-name=libstdc++.so)"
INSTRUMENTED_TESTS = -m pytest -n $(JOBS) -m 'not full' --capture=sys

# Leaks are not reported, since Python, PyTorch and XLA all keep memory to the end.
test-sanitized: strict-plugin .venv/.dev
	$(call install_instrumented,build/sanitized,TORCH_TPU_SANITIZE)
	$(call with_sanitizer,libasan.so) ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
	  build/sanitized/bin/python $(INSTRUMENTED_TESTS) @tests/core.txt @tests/wider.txt $(ARGS)

# ThreadSanitizer cannot follow a process with threads through a fork.
test-threads: strict-plugin .venv/.dev
	$(call install_instrumented,build/threads,TORCH_TPU_SANITIZE_THREADS)
	$(call with_sanitizer,libtsan.so) TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1" \
	  build/threads/bin/python $(INSTRUMENTED_TESTS) -k 'not fork' @tests/threads.txt $(ARGS)

# Every sample of PyTorch's test databases, on the default plugin and on the strict one.
conformance: build strict-plugin .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m conformance --jobs $(JOBS) $(ARGS)

# Many architectures against the CPU, on the strict plugin.
zoo: build strict-plugin .venv/.dev
	PYTHONPATH=tests $(BIN)/python -m zoo --jobs $(JOBS) $(ARGS)

lint: build strict-plugin .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(MAKE) -j $(JOBS) --no-print-directory $(SLOW_LINTS)

mypy: .venv/.dev
	$(BIN)/mypy

tidy-strict-plugin:
	$(BIN)/clang-tidy --quiet -p build/strict \
	  build/strict/CMakeFiles/strict_plugin.dir/Unity/unity_own_cxx.cxx

tidy-%:
	$(BIN)/clang-tidy --quiet -p $(BUILD) $(BUILD)/CMakeFiles/for_lint.dir/Unity/unity_$*_cxx.cxx

format: .venv/.dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

bench: build .venv/.dev
	$(BIN)/python -m benchmarks time $(ARGS)
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.host_cost
	$(BIN)/python -m benchmarks.kernels
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks price $(ARGS)

# Against JAX alone, in one dtype and for one chip.
bench-quick: build .venv/.dev
	$(BIN)/python -m benchmarks time --runners tpu,jax --dtypes float32 --rounds 5 $(ARGS)
	$(BIN)/python -m benchmarks price --runners tpu,jax --dtypes bfloat16 --chips v6e $(ARGS)

clean:
	rm -rf build .venv/.installed

# pip would compile bytecode on one core. As it does, this passes over files for a newer Python.
define install_requirements
	$(BIN)/python -m pip install --quiet --no-compile -r $<
	$(BIN)/python -m compileall -qq -j $(JOBS) -x /tests/ $(call packages,.venv) || true
endef

.venv/.build: requirements/build.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(install_requirements)
	touch $@

.venv/.dev: requirements/dev.txt .venv/.build
	$(install_requirements)
	touch $@

# An editable install keeps a list of the packages.
.venv/.installed: pyproject.toml $(wildcard src/*/*/__init__.py) .venv/.build
	@echo "Building torch_tpu, which takes a few minutes the first time."
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps -e . -C build-dir=$(BUILD)
	touch $@
