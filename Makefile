# Every target sets up what it needs, in .venv and build/.
# Paddle has no build for a Python after 3.13, and PaddleNLP's NumPy has none after 3.12.
find_python = $(or $(shell for version in $1; do PYENV_VERSION=$$version python$$version \
  -c 'import sys; print(sys.executable)' 2>/dev/null && break; done), \
  $(error Found none of the Python versions $1. Install one, or set PYTHON and NLP_PYTHON))
PYTHON ?= $(call find_python,3.13 3.12 3.11 3.10)
NLP_PYTHON ?= $(call find_python,3.12 3.11 3.10)
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Why is the sky blue? Answer in three sentences.
export PROMPT

BIN := .venv/bin
# PaddleNLP holds NumPy and tokenizers at old versions, so only its own tests run beside it.
NLP := .venv/with-paddlenlp
# tools/gpu_check.py runs beside PyTorch and without Paddle.
TORCH := .venv/with-torch
CXX_SOURCES = $(shell find csrc tests tools -name '*.cc' -o -name '*.h' -o -name '*.cu')
# Tests of one file share their ranks and servers, so a file stays in one process.
PYTEST := pytest --numprocesses 2 --dist loadfile
ON_DEVICE := (device or also_on_device)
# The DCU guide needs Paddle 3.2.1. Its tests run in a copy of the sources, with its own library.
OLD := build/paddle-3.2
OLD_COPIES := csrc docs models native_build paddle_moe tests tools pyproject.toml setup.py README.md LICENSE
TOOLKITS := build/cuda-12.0/bin/nvcc build/cuda-12.6/bin/nvcc build/rocm-6/triton
SANITIZED := $(CURDIR)/build/sanitized

.PHONY: run build test test-sanitized test-old-paddle test-full gpu-compile lint format clean

run: build
	@$(BIN)/paddle-moe generate --model_name_or_path "$(MODEL)" --prompt "$$PROMPT"

# Paddle goes in first, so that the library is built against it and it is downloaded only once.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "paddlepaddle>=3.3,<3.4" "setuptools>=77" ninja >&2
	$(BIN)/pip install --no-build-isolation --editable ".[cpu,dev,mpi,serve]" >&2
	touch $@

# Old pip cannot build one of PaddleNLP's dependencies without PEP 517. This install compiles the
# binding against pip's temporary Paddle, so it gets a build folder of its own.
$(NLP)/installed: .venv/installed
	$(NLP_PYTHON) -m venv $(NLP)
	cp -aT build/native build/with-paddlenlp
	PADDLE_MOE_BUILD_DIR=build/with-paddlenlp $(NLP)/bin/pip install --use-pep517 --editable ".[cpu,dev,mpi,serve,paddlenlp]" >&2
	touch $@

$(TORCH)/installed: .venv/installed
	$(PYTHON) -m venv $(TORCH)
	$(TORCH)/bin/pip install numpy torch==2.16.0 >&2
	touch $@

build: .venv/installed
	@$(BIN)/python -m native_build

test: $(NLP)/installed build
	$(BIN)/$(PYTEST) -m "not (slow or toolkits or paddlenlp or device)"
	PADDLE_MOE_TEST_DEVICE=sm_90 $(BIN)/$(PYTEST) -m "$(ON_DEVICE) and not slow"
	$(NLP)/bin/$(PYTEST) -m "paddlenlp and not slow"

# Python is not built with ASan, so the runtime is preloaded, with libstdc++ for it to hook `throw`.
# Its dlopen ignores Paddle's run path.
# The two checks that are off fire inside Python and Paddle.
test-sanitized: .venv/installed
	PADDLE_MOE_SANITIZE=1 PADDLE_MOE_BUILD_DIR="$(SANITIZED)" $(BIN)/python -m native_build "$(SANITIZED)/library"
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	LD_LIBRARY_PATH="$$(echo $(CURDIR)/.venv/lib/*/site-packages/paddle/libs)" \
	PADDLE_MOE_SANITIZE=1 ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0 \
	PADDLE_MOE_TEST_LIBRARY_DIR="$(SANITIZED)/library" \
	$(BIN)/$(PYTEST) --capture=sys -m "not slow or emulated" tests/ops tests/engine tests/training/test_gradients.py tests/gpu/test_emulated_models.py

test-old-paddle:
	mkdir -p $(OLD) && cd $(OLD) && rm -rf $(OLD_COPIES)
	tar -c --exclude='_native*.so' --exclude=_build.json --format=posix $(OLD_COPIES) | tar -x -C $(OLD)
	cd $(OLD) && $(PYTHON) -m venv .venv && $(BIN)/pip install paddlepaddle==3.2.1 "setuptools>=77" ninja >&2
	cd $(OLD) && $(BIN)/pip install --no-build-isolation --editable ".[dev,serve]" >&2
	cd $(OLD) && $(BIN)/$(PYTEST) -m "not slow" -k "not emulated" tests/ops tests/training tests/engine/test_families.py
	cd $(OLD) && PADDLE_MOE_TEST_DEVICE=gfx928 $(BIN)/$(PYTEST) tests/gpu/test_on_device.py tests/training/test_layer.py

build/cuda-%/bin/nvcc:
	micromamba create -q -y -p "$(CURDIR)/build/cuda-$*" -c conda-forge \
	  cuda-version=$* cuda-nvcc-impl cuda-nvcc-tools cuda-cudart-dev cuda-cccl

# A compiler for gfx942. Triton's wheel is there only for the HIP 6.1 headers in it.
build/rocm-6/triton: | .venv/installed
	micromamba create -q -y -p "$(CURDIR)/$(@D)" -c conda-forge rocm-device-libs=6.4 clang-tools=19 clang=19 lld=19
	$(BIN)/pip download --no-deps --only-binary :all: --python-version 3.11 -d $(@D) triton==3.2.0 >&2
	unzip -q $(@D)/triton-*.whl 'triton/backends/amd/include/*' -d $(@D) && rm $(@D)/triton-*.whl

# Needs micromamba and unzip, and what gpu-compile needs.
test-full: test test-sanitized test-old-paddle $(TORCH)/installed $(TOOLKITS)
	$(BIN)/$(PYTEST) -m "slow and not (emulated or paddlenlp or device)"
	$(NLP)/bin/$(PYTEST) -m "slow and paddlenlp"
	PADDLE_MOE_TEST_DEVICE=gfx928 $(BIN)/$(PYTEST) -m "$(ON_DEVICE)"
	PADDLE_MOE_TEST_DEVICE=sm_90 $(BIN)/$(PYTEST) tests/training/test_gradients.py

# Needs nvcc, cuobjdump and nvdisasm, and Debian's hipcc, libamdhip64-dev and rocm-device-libs.
gpu-compile: build
	$(BIN)/pytest -m "toolkits and not slow"

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	@$(BIN)/clang-format -i $(CXX_SOURCES)

clean:
	rm -rf .venv build paddle_moe/_native*.so paddle_moe/_build.json
