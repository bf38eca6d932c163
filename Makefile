PYTHON ?= python3
# The release that the tests run on. Any from 2.11 on will do: make install TORCH=torch
TORCH ?= torch==2.13.0
MODEL ?= bica
BIN := .venv/bin
# Three workers keep two cores busy while a test waits for a browser or another process.
WORKERS ?= -n 3 --dist loadfile
# Where test-newest and test-lowest keep their environments.
ENVS ?= build/envs

.PHONY: install test test-newest test-lowest demo bench study reproduce gpu-check

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)"
	$(BIN)/pip install -e ".[dev]"
	touch $@

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(WORKERS)

# The tests with the newest release of every dependency, and with the lowest that setup.cfg states.
test-newest: RELEASES = --upgrade --upgrade-strategy eager
test-lowest: RELEASES = --constraint $(ENVS)/lowest.txt
test-lowest: $(ENVS)/lowest.txt
test-newest test-lowest: test-%:
	$(PYTHON) -m venv $(ENVS)/$*
	$(ENVS)/$*/bin/pip install --quiet $(RELEASES) -e ".[dev]"
	$(ENVS)/$*/bin/pip freeze --exclude-editable | xargs
	$(ENVS)/$*/bin/pytest $(or $(ARGS),$(WORKERS))

$(ENVS)/lowest.txt: setup.cfg
	mkdir -p $(ENVS)
	sed -nE 's/^ +([A-Za-z0-9_-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg > $@

demo/rooms/truth.json: | install
	$(BIN)/densecap3d synth demo/rooms

demo: demo/rooms/truth.json
	$(BIN)/lightning fit --config $(MODEL)-demo.yaml
	$(BIN)/densecap3d describe $$(head -n 3 demo/rooms/scannet/scannetv2_val.txt | sed 's|^|demo/rooms/scannet/scans/|') \
		--ckpt $$(ls -t demo/runs/*/checkpoints/best-scst.ckpt | head -n 1) --html demo/$(MODEL).html >/dev/null
	@echo "Open demo/$(MODEL).html to see three held-out rooms with their captions."

bench: install
	$(BIN)/python -m benchmarks.run $(ARGS)

study: install
	$(BIN)/python -m benchmarks.study $(ARGS)

reproduce: install
	$(BIN)/python -m benchmarks.reproduce $(ARGS)

# Installs nothing, so that it runs offline: with .venv if there is one, and else with the Python at hand.
gpu-check: PY := PYTORCH_NVML_BASED_CUDA_CHECK=1 PYTHONPATH=build/gpu-check $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	rm -rf build/gpu-check && mkdir -p build/gpu-check
	cp -R src/densecap3d build/gpu-check && cp -R configs build/gpu-check/densecap3d
	$(PY) -m benchmarks.gpu_check $(ARGS)
