PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
TORCH_INDEX :=
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# Only the command line sets these: a shell may have its own DATA or RUN.
NODES :=
GPUS :=
HOSTS :=
DATA :=
RECIPE :=
RUN :=
ARGS :=
SBATCH_ARGS ?=

# A value as one shell word, whatever it holds. A leading ~/ still means home.
word_of = '$(subst ','\'',$(if $(filter ~/%,$(firstword $(value $(1)))),$(subst ~/,$(HOME)/,$(value $(1))),$(value $(1))))'

REQUEST = --nodes=$(call word_of,NODES) --gpus=$(call word_of,GPUS) \
	$(if $(value RECIPE),$(call word_of,RECIPE),$(if $(value DATA),finetune,demo)) \
	$(if $(value DATA),data.source=$(call word_of,DATA)) $(if $(value RUN),run.dir=$(call word_of,RUN)) $(value ARGS)

.PHONY: other-torch help setup train submit eval data test test-slow lint bench gpu-check drill

help: ## list these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

setup: $(INSTALLED) ## create .venv and install the project; the other targets do this when needed: [TORCH_INDEX=url]

train: $(INSTALLED) ## shard, train and evaluate: [NODES=2] [GPUS=n] [HOSTS=a,b] [DATA=dir] [RECIPE=name] [RUN=dir] [ARGS="k=v ..."]
	@exec $(BIN)/yolov3 run --hosts=$(call word_of,HOSTS) $(REQUEST)

submit: $(INSTALLED) ## the same as SLURM jobs: [SBATCH_ARGS="--partition=p --account=a --time=t"]
	@exec $(BIN)/yolov3 submit --sbatch-args=$(call word_of,SBATCH_ARGS) $(REQUEST)

eval: $(INSTALLED) ## score a run's new models: RUN=dir
	$(if $(value RUN),,$(error Name the run: make eval RUN=runs/NAME))
	@exec $(BIN)/yolov3 eval $(call word_of,RUN) $(value ARGS)

data: $(INSTALLED) ## fetch COCO 2017 into datasets/coco, verify it and shard it into shards/coco
	@exec $(BIN)/yolov3 download datasets/coco shards/coco $(value ARGS)

test: $(INSTALLED) ## run the tests: [ARGS="pytest options"]
	@$(BIN)/python -m compileall -q pipeline # once, and not in each of the tests' hundreds of processes
	$(BIN)/pytest -n 2 --dist worksteal $(value ARGS)

test-slow: $(INSTALLED) ## run the long tests that `test` leaves out
	$(BIN)/pytest -n 2 --dist worksteal -m slow $(value ARGS)

lint: $(INSTALLED) ## check style, types and the layering of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED) ## run the benchmarks, beside ultralytics: [DATA=dir] [ARGS="--short names"]
	$(BIN)/python benchmarks/run.py --data=$(call word_of,DATA) $(value ARGS)

gpu-check: ## run the CUDA tests and timings, with no network, in .venv or else in python3's own environment: [ARGS="--out file"]
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(if $(wildcard $(INSTALLED)),$(BIN)/python,python3) benchmarks/gpu_check.py $(value ARGS)

drill: $(INSTALLED) ## kill training and cut its storage at random moments, and check that it ends as if unbroken: [ARGS="--bucket --kills 26 --seed 0"]
	$(BIN)/python benchmarks/fault_drill.py $(value ARGS)

$(INSTALLED): pyproject.toml constraints.txt $(if $(TORCH_INDEX),other-torch)
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH_INDEX),$(BIN)/python -m pip uninstall --yes torch torchvision)
	$(if $(TORCH_INDEX),$(BIN)/python -m pip install --index-url $(call word_of,TORCH_INDEX) $$(grep ^torch constraints.txt))
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@
