# The front door to CMake. Each target installs the packages that it needs, on Debian and Ubuntu.
#
#   make                  build build/gesso, for this machine's GPUs
#   make run              build it and answer PROMPT with MODEL
#   make check-model      compare gesso with transformers on MODEL
#   make install          into PREFIX; `make uninstall` takes it out again
#   make package          Debian packages and a tarball for all GPUs, in build/packages
#   make test             the tests that need no GPU, no Hub and no torch
#   make test-reference   the comparisons with torch and transformers
#   make test-slow        the checks that take minutes
#   make soak             2,000 requests from 64 clients to the server, plainly and under ThreadSanitizer
#   make fuzz             each parser under libFuzzer, for FUZZ_SECONDS
#   make lint             formatting, static analysis and the order of includes
#   make format           rewrite the sources as `make lint` wants them
#   make clean

BUILD ?= build
MODEL ?= Qwen/Qwen3-0.6B
PROMPT ?= Tell me a story.
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 600
# Such as -DGESSO_CUDA=OFF.
CMAKE_FLAGS ?=
# Such as -k tokenizer.
PYTEST_FLAGS ?=
# Such as --device cpu.
CHECK_FLAGS ?=
# A Python that has the packages of tests/requirements-*.txt. If none is given, they are installed under .venv.
PYTHON ?=

# The prompt reaches the script through the environment, so that neither make nor a shell reads anything into it.
override PROMPT := $(value PROMPT)
export PROMPT
export CMAKE_GENERATOR ?= Ninja

python = $(or $(PYTHON),.venv/$(1)/bin/python)
python_packages = $(if $(PYTHON),,.venv/$(1)/installed)
pytest = GESSO_BUILD=$(BUILD) $(call python,$(1)) -m pytest -m '$(2)' $(PYTEST_FLAGS)

define compile
cmake -B $(BUILD) --log-level=NOTICE -DGESSO_TESTS=$(1) $(CMAKE_FLAGS)
cmake --build $(BUILD)
endef

.PHONY: all run check-model install uninstall package tests test test-reference test-slow soak fuzz lint format clean
.NOTPARALLEL:

all:
	@scripts/install-packages.sh build
	$(call compile,OFF)

run: all
	@scripts/run-starter.sh $(BUILD)/gesso "$(MODEL)" "$$PROMPT"

check-model: all $(call python_packages,reference)
	@scripts/install-packages.sh check
	cmake -B $(BUILD) --log-level=WARNING -DGESSO_TESTS=ON
	cmake --build $(BUILD) --target dump_logits
	@$(call python,reference) scripts/check_model/check.py --build $(BUILD) $(CHECK_FLAGS) -- "$(MODEL)"

refresh_libraries = [ -n "$(DESTDIR)" ] || [ "$$(id -u)" != 0 ] || /sbin/ldconfig

install: all
	cmake --install $(BUILD) --prefix "$(PREFIX)"
	@$(refresh_libraries)

uninstall:
	@scripts/uninstall.sh "$(DESTDIR)$(PREFIX)"
	@$(refresh_libraries)

package:
	$(MAKE) all BUILD=$(BUILD)-package CMAKE_FLAGS="-DGESSO_CUDA_ARCHITECTURES=all $(CMAKE_FLAGS)"
	@scripts/install-packages.sh package
	cpack --config $(BUILD)-package/CPackConfig.cmake -B $(BUILD)/packages

tests:
	@scripts/install-packages.sh build test
	$(call compile,ON)

test: tests $(call python_packages,test)
	ctest --test-dir $(BUILD) --output-on-failure --parallel $$(nproc)
	$(call pytest,test,not reference and not slow)

test-reference: tests $(call python_packages,reference)
	$(call python,reference) -c 'import torch, transformers'
	$(call pytest,reference,reference and not slow)

test-slow: tests $(call python_packages,slow)
	$(call pytest,slow,slow)

soak: all $(call python_packages,test)
	$(MAKE) all BUILD=$(BUILD)-tsan CMAKE_FLAGS="-DGESSO_SANITIZE=thread -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O2"
	for build in $(BUILD) $(BUILD)-tsan; do \
	    GESSO_SOAK_REQUESTS=2000 GESSO_BUILD=$$build $(call python,test) -m pytest -s $(PYTEST_FLAGS) \
	        tests/apps/server/test_soak.py || exit; \
	done

fuzz:
	@scripts/install-packages.sh build test fuzz
	CC=clang cmake -B $(BUILD)-fuzz --log-level=WARNING -DGESSO_FUZZ=ON -DGESSO_SANITIZE=address,undefined \
	    -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS=-O1
	cmake --build $(BUILD)-fuzz --target fuzzers
	scripts/fuzz.sh $(BUILD)-fuzz $(FUZZ_SECONDS)

lint: tests $(call python_packages,test)
	@scripts/install-packages.sh lint
	scripts/lint.sh check $(call python,test) $(BUILD)

format: $(call python_packages,test)
	@scripts/install-packages.sh lint
	scripts/lint.sh format $(call python,test)

clean:
	rm -rf $(BUILD)

.venv/slow/installed: tests/requirements-reference.txt
.venv/%/installed: tests/requirements-%.txt tests/requirements-test.txt
	@scripts/install-packages.sh python
	python3 -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@
