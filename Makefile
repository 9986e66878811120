# Every target sets up what it needs. Several worktrees can share one environment: make build VENV=/path/to/.venv

VENV ?= .venv
PYTHON ?= python3
# Those that `make wheel` builds for.
PYTHONS ?= $(PYTHON)
# The version of torch for a framework's environment: make integration-vllm TORCH=2.15
TORCH ?= $(USUAL_TORCH)
JOBS ?= $(shell nproc)
# Passed on to the demo, pytest, ctest, the benchmarks or the sweep: make bench ARGS=small_op
ARGS ?=

USUAL_TORCH := 2.13
override VENV := $(abspath $(VENV))
export PATH := $(VENV)/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python
INTEGRATIONS := $(patsubst tests/integrations/%/requirements.txt,integration-%,$(wildcard tests/integrations/*/requirements.txt))
SWEEPS := conformance conformance-forms conformance-tpu conformance-h100 distributed zoo ecosystem $(INTEGRATIONS) fuzz fuzz-parsers stress sanitize
# JAX starts libtpu whenever it is installed, and libtpu then asks the cloud's metadata server which machine it is on.
test test-python test-slow bench $(SWEEPS): export JAX_PLATFORMS := cpu
test test-python test-slow bench $(SWEEPS): export TPU_SKIP_MDS_QUERY := 1

BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet
# Named by content, not dated, so that worktrees with the same pyproject.toml agree that nothing is left to install.
INSTALLED := $(VENV)/installed/$(firstword $(shell cksum pyproject.toml))
# The lock lets two builds of one tree overlap safely.
COMPILE := flock build/extension $(BIN)/cmake --build build/extension --parallel $(JOBS) --target install
TORCH_DOWNLOADS := SYSTOLIC_TORCH_DOWNLOADS=$(CURDIR)/build/torch
ADDRESS := address,undefined
METADATA_ONLY := --no-build-isolation --no-deps -C wheel.cmake=false -C 'wheel.exclude=systolic/*'
# Only an environment that has a library can tell whether the targets of its patches have moved.
PATCH_TARGETS := tests/test_patches.py::test_no_target_has_moved
C_FILES := $(shell find src tests -name '*.c')
CXX_FILES := $(shell find src -name '*.cpp')
HEADERS := $(shell find src tests -name '*.h')

.PHONY: demo test prepare bench gpu-check gpu-kit peers wheel $(SWEEPS) integrations shim build libtpu libtpu-if-offered format lint types test-c test-python test-slow test-install test-wheel clean
.NOTPARALLEL:

demo: export TORCH_TPU_CHECK_TARGET ?= h100
demo: $(INSTALLED)-demo build
	$(BIN)/python examples/finetune_gpt2.py $(ARGS)

test: prepare test-c test-python

# pip uses one core, so the rest of the packages arrive during the build.
prepare: build/extension/build.ninja
	$(MAKE) --no-print-directory $(INSTALLED)-dev & $(COMPILE); status=$$?; wait $$! && exit $$status

bench: $(INSTALLED)-bench build
	$(BIN)/python -m benchmarks $(ARGS)

# This one installs nothing, since a machine with a GPU may have no network. It uses the environment if there is one.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# What such a machine is likely to lack: the headers of PJRT and xxHash, and a module that PyTorch's samples of ops import.
gpu-kit: $(INSTALLED)-dev
	rm -rf build/gpu-kit && mkdir -p build/gpu-kit
	cd $$($(BIN)/python cmake/build_environment.py xla_plugins)/.. && \
	  cp -r --parents xla_plugins/xla_cpu_pjrt/include expecttest $(CURDIR)/build/gpu-kit
	$(BIN)/python cmake/build_environment.py --download-xxhash build/gpu-kit/xxhash

# The other TPU backends, for `make bench`. Each pins its own torch. TorchTPU's dependencies would bring libtpu.
peers:
	$(PYTHON) -m venv build/peers/torch_tpu && $(PYTHON) -m venv build/peers/torch_xla
	cd build/peers/torch_tpu && bin/pip install --quiet torch==2.13.0 transformers==5.27.1 xla-cpu-pjrt==0.0.1 \
	  absl-py frozendict immutabledict portpicker pyzmq && bin/pip install --quiet --no-deps torch-tpu==0.2.0 && touch installed
	cd build/peers/torch_xla && bin/pip install --quiet torch==2.9.0 torch-xla==2.9.0 transformers==5.27.1 && touch installed

# One wheel for each Python, with a shim for each version of torch. auditwheel tags it with the oldest glibc that it runs on.
wheel: export SYSTOLIC_TORCH_VERSIONS ?= all
wheel:
	rm -f build/wheel/*/*.whl
	for python in $(PYTHONS); do \
	  tree=$(CURDIR)/build/wheel/$$($$python -c 'import sys; print(sys.implementation.cache_tag)') && \
	  $$python -m venv $$tree && $$tree/bin/pip install --quiet 'pip>=25.1' && $$tree/bin/pip install --quiet --group wheel && \
	  PATH=$$tree/bin:$$PATH CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $$tree/bin/pip wheel --quiet --no-build-isolation --no-deps \
	    -C "build-dir=$$tree/objects/$$SYSTOLIC_TORCH_VERSIONS" -C cmake.define.$(TORCH_DOWNLOADS) --wheel-dir $$tree . && \
	  PATH=$$tree/bin:$$PATH auditwheel repair --exclude 'libtorch*' --exclude libc10.so --wheel-dir dist $$tree/*.whl || exit; \
	done

conformance: $(INSTALLED)-dev build
	$(BIN)/python -m tests.opinfo --dtypes f32,bf16,i64,bool,c64,errors --max-samples 0 \
	  --jobs $(JOBS) --journal build/conformance.jsonl $(ARGS)

conformance-forms: $(INSTALLED)-dev build
	$(BIN)/python -m tests.opinfo --mode dry --dtypes f32,i64,c64 --max-samples 6 --jobs $(JOBS) $(ARGS)

conformance-tpu: $(INSTALLED)-dev libtpu build
	$(BIN)/python -m tests.opinfo.targets $(ARGS)

# The rows of ATen in each dtype, padded and not; then the rows of our own; then the collectives.
conformance-h100: $(INSTALLED)-dev build
	printf '%s\n' --targets=h100 '--targets=h100 --padded' | xargs -L 1 -P $(JOBS) $(BIN)/python -m tests.opinfo.targets $(ARGS)
	TORCH_TPU_CHECK_TARGET=h100 $(BIN)/python -m pytest --numprocesses $(JOBS) \
	  $(patsubst %,tests/test_%.py,attention extra_ops flex_attention paged_attention sparse_core)
	SYSTOLIC_TEST_THOROUGH=1 $(BIN)/python -m pytest tests/test_distributed.py -k 'accept and h100'

distributed: $(INSTALLED)-dev libtpu-if-offered build
	SYSTOLIC_TEST_THOROUGH=1 $(BIN)/python -m pytest $(patsubst %,tests/test_%.py,distributed slices sparse_tables) $(ARGS)

zoo: $(INSTALLED)-torchvision build
	$(BIN)/python -m tests.zoo --checks eager,lengths,compiled --jobs $(JOBS) --journal build/zoo.jsonl $(ARGS)

ecosystem: $(INSTALLED)-torchvision build
	$(BIN)/python -m pytest tests/ecosystem $(PATCH_TARGETS) $(ARGS)

# Nearly all of its time is the compiler's. These skip LLVM's optimizations, and none of XLA's.
fuzz: export XLA_FLAGS ?= --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false
fuzz: $(INSTALLED)-dev build
	$(BIN)/python -m tests.fuzz --jobs $(JOBS) $(ARGS)

# Needs Clang, for libFuzzer. Only the files with parsers are instrumented, and the core supplies whatever they call.
fuzz-parsers: $(INSTALLED)-fuzz build
	mkdir -p build/fuzz/c build/fuzz/python
	clang -std=c17 -D_GNU_SOURCE -O1 -g -fsanitize=fuzzer,$(ADDRESS) -fno-sanitize-recover=all -Isrc -o build/fuzz/parsers \
	  -I$$(sed -n 's/^XXHASH_INCLUDE_DIR:PATH=//p' build/extension/CMakeCache.txt) \
	  -I$$($(BIN)/python cmake/build_environment.py xla_plugins)/xla_cpu_pjrt/include tests/fuzz/parsers.c src/base/*.c \
	  src/hlo/label.c src/cache/entry.c $(patsubst %,src/pjrt/%.c,check identity message offline options platform proto target workers) \
	  build/extension/libcore.a
	build/fuzz/parsers -max_total_time=120 -max_len=256 -artifact_prefix=build/fuzz/ $(ARGS) build/fuzz/c
	$(BIN)/python -m tests.fuzz.parsers -max_total_time=120 -artifact_prefix=build/fuzz/ $(ARGS) build/fuzz/python

stress: $(INSTALLED)-dev build
	$(BIN)/python -m tests.stress $(ARGS)

sanitize: $(INSTALLED)-dev
	for each in $(or $(ARGS),address thread); do VENV=$(VENV) JOBS=$(JOBS) tests/stress/sanitize.sh $$each || exit; done

integrations: $(INTEGRATIONS)

$(INTEGRATIONS): integration-%: build shim build/integrations/torch-$(TORCH)/%/installed
	build/integrations/torch-$(TORCH)/$*/bin/python -m pytest tests/integrations/$* $(PATCH_TARGETS) $(ARGS)

# Adds the shim for another version of torch than the environment's.
shim: build
ifneq ($(TORCH),$(USUAL_TORCH))
	SYSTOLIC_TORCH_VERSIONS=$(TORCH) $(CONFIGURE) -B build/shim-$(TORCH) -D$(TORCH_DOWNLOADS)
	$(BIN)/cmake --build build/shim-$(TORCH) --parallel $(JOBS) --target torch-$(TORCH)
	$(BIN)/cmake --install build/shim-$(TORCH) --component shims --prefix python
endif

# Builds the extension into this tree's python/systolic.
build: build/extension/build.ninja
	$(COMPILE)
	@$(MAKE) --no-print-directory --silent $(INSTALLED)-entry-point

libtpu: $(INSTALLED)-libtpu

# Not every package index offers libtpu, and most tests do without it.
libtpu-if-offered:
	@$(MAKE) --no-print-directory --silent libtpu || \
	  echo 'WARNING: libtpu could not be installed. Its tests are skipped, so nothing checks that a TPU accepts the programs.'

format: $(INSTALLED)-dev
	@$(BIN)/clang-format -i $(C_FILES) $(CXX_FILES) $(HEADERS)
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format

TIDY := xargs -n 1 -P $(JOBS) $(BIN)/clang-tidy --quiet -p

lint: $(INSTALLED)-dev build/extension/build.ninja build/c-tests/build.ninja
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES) $(CXX_FILES) $(HEADERS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@for tree in build/c-tests build/extension; do $(BIN)/ninja --quiet -C $$tree build.ninja; done
	@echo $(C_FILES) | $(TIDY) build/c-tests
	@echo build/extension/CMakeFiles/torch-*.dir/Unity/*.cxx | $(TIDY) build/extension

types: $(INSTALLED)-dev build
	$(BIN)/mypy

test-c: libtpu-if-offered build/c-tests/build.ninja
	flock build/c-tests $(BIN)/cmake --build build/c-tests --parallel $(JOBS)
	$(BIN)/ctest --test-dir build/c-tests --parallel $(JOBS) --output-on-failure --no-tests=error $(ARGS)

test-python: $(INSTALLED)-dev libtpu-if-offered build
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist worksteal -m 'not slow' $(ARGS)

test-slow: $(INSTALLED)-dev libtpu-if-offered build
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist worksteal -m slow $(ARGS)

test-install:
	PYTHON=$(PYTHON) tests/install.sh

test-wheel: wheel build
	PYTHON=$(PYTHON) JOBS=$(JOBS) tests/install.sh $(or $(ARGS),2.11.0 2.12.1 2.13.0 2.14.1 2.15.0)

clean:
	rm -rf build dist python/systolic/_native

CONFIGURE := $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python

build/extension/build.ninja: | $(INSTALLED)-build
	$(CONFIGURE) -B $(@D) -DCMAKE_INSTALL_PREFIX=$(CURDIR)/python -DCMAKE_INSTALL_MESSAGE=NEVER \
	  -DSYSTOLIC_SANITIZERS=$(SANITIZERS)

build/c-tests/build.ninja: | $(INSTALLED)-dev
	$(CONFIGURE) -B $(@D) -DSYSTOLIC_C_TESTS=ON -DSYSTOLIC_SANITIZERS=$(or $(SANITIZERS),$(ADDRESS))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(addprefix $(INSTALLED)-,build demo bench dev libtpu ecosystem fuzz): $(INSTALLED)-%: | $(BIN)/python
	$(PIP_INSTALL) 'pip>=25.1'
	$(PIP_INSTALL) --group $*
	@mkdir -p $(@D) && touch $@

# A torchvision that was made for another build of torch would break every import of Transformers.
$(INSTALLED)-torchvision: $(INSTALLED)-ecosystem
	$(BIN)/python -c 'import torchvision' 2>/dev/null || $(BIN)/python -m pip uninstall --yes torchvision timm grad-cam
	touch $@

# Installs the metadata alone, for the entry point. An editable install would tie the environment to one tree, whereas
# a .pth file, which names the first tree built, yields to PYTHONPATH.
$(INSTALLED)-entry-point: | $(INSTALLED)-build python/systolic/_autoload.py
	$(PIP_INSTALL) $(METADATA_ONLY) .
	pth=$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/systolic-checkout.pth; \
	  test -d "$$(cat $$pth 2>/dev/null)" || echo $(CURDIR)/python > $$pth
	touch $@

# Each framework has an environment of its own. A package that would bring CUDA with it is listed apart. The lists for
# another version of torch are in a folder of that name.
LISTS = tests/integrations/$*$(if $(filter-out $(USUAL_TORCH),$(TORCH)),/torch-$(TORCH))
.SECONDEXPANSION:
build/integrations/torch-$(TORCH)/%/installed: $$(LISTS)/requirements.txt $$(wildcard $$(LISTS)/requirements-*.txt) pyproject.toml | $(INSTALLED)-build
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet torch==$(TORCH).0 --group integration -r $<
	$(foreach list,$(filter %-no-deps.txt,$^),$(@D)/bin/python -m pip install --quiet --no-deps -r $(list))
	rm -f $(@D)/systolic-*.whl && $(BIN)/python -m pip wheel --quiet $(METADATA_ONLY) --wheel-dir $(@D) .
	$(@D)/bin/python -m pip install --quiet --no-deps --force-reinstall $(@D)/systolic-*.whl
	touch $@
