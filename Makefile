BIN := .venv/bin
READY := .venv/.ready
# Packages are compiled when first imported, which is quicker than all of them at install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-full test-lowest test-newest census census-deployed
.PHONY: test-gpu gpu gpu-verbs gpu-deployed gpu-check gpu-benchmark lint docs notebooks pictures

demo: $(READY)
	$(BIN)/causal patch --model gpt2 --task ioi --site head --plot heads.png

test: $(READY)
	$(BIN)/pytest -n 2 -m "not slow and not full"

# Paper studies, real models, other processes, notebooks, the manual and installs.
# Ranks and the compiler run apart from the real models, as together they would need over 20 GB.
WITH_PROCESSES := tests/distributed tests/hooks/decoding
test-slow: $(READY)
	$(BIN)/pytest -n 2 -m "slow and not full" $(WITH_PROCESSES)
	$(BIN)/pytest -n 2 -m "slow and not full" $(WITH_PROCESSES:%=--ignore=%)

# Whole data sets, whole notebooks and long training, which CI has no time for.
test-full: $(READY)
	$(BIN)/pytest -n 2 -m full

# The quick tests with the oldest and the latest versions that pyproject.toml allows.
# The latest are those that a plain install gets.
test-lowest: PYTHON ?= python3.11
test-lowest: RESOLUTION := lowest-direct
test-newest: PYTHON ?= python3.13
test-newest: RESOLUTION := highest
test-lowest test-newest: $(READY)
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) .venv-$@
	$(BIN)/uv pip install --quiet --python .venv-$@ --resolution $(RESOLUTION) -e ".[test]"
	.venv-$@/bin/pytest -n 2 -m "not slow and not full"

# Every model family in transformers against plain hooks. Rewrites docs/reference/families.md.
census: $(READY)
	TQDM_DISABLE=1 $(BIN)/python -m tests.census

# Each kind of wiring, quantised, adapted or with kernels. Rewrites docs/reference/deployments.md.
census-deployed: $(READY)
	OMP_NUM_THREADS=1 TQDM_DISABLE=1 $(BIN)/python -m tests.census.deployed

# The equality tests and the benchmark on a real GPU, with random weights and no network.
# They install nothing, and use the active Python. Each part is stopped after 9.5 minutes.
DEVICE ?= cuda
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
ON_GPU := HF_HUB_OFFLINE=1 CAUSAL_TEST_DEVICE=$(DEVICE) timeout 570 $(GPU_PYTHON)
GPU_MODELS ?= random-gpt2:float32 random-llama-1b:bfloat16 random-granite-1b:bfloat16

test-gpu:
	$(MAKE) --keep-going --jobs=1 gpu-verbs gpu-deployed gpu-check gpu-benchmark

gpu:
	$(ON_GPU) -c "import torch; torch.ones(1, device='$(DEVICE)')"

gpu-verbs gpu-deployed: gpu
	$(ON_GPU) -m pytest -n auto --maxprocesses 6 tests/gpu/test_$(@:gpu-%=%).py

gpu-check: gpu
	$(ON_GPU) -m pytest --capture=no tests/gpu/test_check.py

gpu-benchmark: gpu
	$(ON_GPU) -m benchmarks.loops targets --device $(DEVICE) --models $(GPU_MODELS) \
		--sizes small large --no-peers --no-cli

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict

# Runs the notebooks and saves their outputs.
notebooks: $(READY)
	$(BIN)/python -m tests.notebooks notebooks/*.ipynb

# Runs the guides and saves their pictures.
pictures: $(READY)
	$(BIN)/python -m tests.manual

$(READY): pyproject.toml constraints.txt
	python3 -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@
