# Every target sets up what it needs, in .venv and build/.
PYTHON ?= python3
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
SANITIZED := $(CURDIR)/build/sanitized

.PHONY: run build test test-sanitized test-full gpu-compile lint format clean

run: build
	@$(BIN)/paddle-moe generate --model_name_or_path "$(MODEL)" --prompt "$$PROMPT"

# Paddle goes in first, so that the library is built against it and it is downloaded only once.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "paddlepaddle>=3.3,<3.4" "setuptools>=77" ninja >&2
	$(BIN)/pip install --no-build-isolation --editable ".[cpu,dev,mpi,serve]" >&2
	touch $@

# Old pip cannot build one of PaddleNLP's dependencies without PEP 517.
$(NLP)/installed: .venv/installed
	$(PYTHON) -m venv $(NLP)
	$(NLP)/bin/pip install --use-pep517 --editable ".[cpu,dev,mpi,serve,paddlenlp]" >&2
	touch $@

$(TORCH)/installed: .venv/installed
	$(PYTHON) -m venv $(TORCH)
	$(TORCH)/bin/pip install numpy torch==2.13.0 >&2
	touch $@

build: .venv/installed
	@$(BIN)/python -m native_build

test: $(NLP)/installed build
	$(BIN)/$(PYTEST) -m "not (slow or toolkits or paddlenlp or device)"
	PADDLE_MOE_TEST_DEVICE=sm_90 $(BIN)/$(PYTEST) -m "device and not slow"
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

test-full: test test-sanitized $(TORCH)/installed
	$(BIN)/$(PYTEST) -m "slow and not (emulated or paddlenlp)"
	$(NLP)/bin/$(PYTEST) -m "slow and paddlenlp"

# Needs nvcc, and Debian's hipcc, libamdhip64-dev and rocm-device-libs.
gpu-compile: build
	$(BIN)/pytest -m toolkits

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
