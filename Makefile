# Every target sets up .venv by itself. Pass options with ARGS, as in: make run ARGS="--data alpaca"
PYTHON ?= python3
PROFILE ?= gpu
STUDIES ?= controlpe-refusal controlpe-gsm8k pcp-main tuning-size udg-main prca-main
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt
# By default pytest-xdist would give the notebooks, which are adjacent and take most of the time, to one worker.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: run lab test test-full test-lowest lock notebooks assignments reproduce site bench bench-dials

run: .venv/.ready  ## the brevity dial, end to end
	$(BIN)/promptlab run 01 02 03 $(ARGS)

lab: .venv/.ready  ## the course in JupyterLab
	$(BIN)/jupyter lab notebooks/00_start_here.ipynb $(ARGS)

test: .venv/.ready  ## lint, import layers, types, unit tests, and every notebook at the smoke profile
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	$(PYTEST) $(ARGS)

test-full: test  ## also the slow checks
	$(INSTALL) -e ".[site,slow]"
	$(PYTEST) -m slow

test-lowest:  ## the tests with the oldest versions that pyproject.toml admits, in an environment of their own
	$(PYTHON) -m venv .venv/lowest
	grep -oE '"[][a-z0-9-]+>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' > .venv/lowest/pins.txt
	.venv/lowest/bin/python -m pip install --quiet -c .venv/lowest/pins.txt -e ".[onnx,test]"
	.venv/lowest/bin/pytest $(ARGS)

lock: .venv/.ready  ## install every extra, and write the installed versions to constraints.txt
	$(INSTALL) -e ".[bench,cluster,lab,onnx,site,slow,test,translate]"
	$(BIN)/python scripts/lock_dependencies.py

notebooks: .venv/.ready  ## run the notebooks with their defaults, and keep the outputs in notebooks/
	$(BIN)/python scripts/refresh_notebooks.py $(ARGS)
	$(BIN)/python scripts/plot_methods.py

assignments: .venv/.ready  ## run the assignments' solutions, and write each expected result into its starter
	$(BIN)/python scripts/refresh_assignments.py $(ARGS)

reproduce: .venv/.ready  ## the course and its main studies on real weights; the rows go in data/studies
	$(BIN)/promptlab run --profile $(PROFILE)
	for study in $(STUDIES); do $(BIN)/promptlab reproduce $$study --profile $(PROFILE) --out data $(ARGS) || exit; done

site: .venv/.ready  ## the notebooks and the docs as a static site, in site/
	$(INSTALL) -e ".[site]"
	$(BIN)/python scripts/build_site.py

bench: .venv/.ready  ## every method's speed beside transformers, peft, TRL and SetFit
	$(INSTALL) -e ".[bench]"
	$(BIN)/python -m benchmarks $(ARGS)

bench-dials: .venv/.ready .venv/repeng  ## ControlPE beside activation steering and mixing logits
	PYTHONPATH=.venv/repeng $(BIN)/python -m benchmarks.dials $(ARGS)

.venv/.ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("promptlab needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	$(INSTALL) -e ".[lab,onnx,test]"
	touch $@

# repeng needs numpy 1, so it goes, with a pandas to match, in a directory that only this benchmark puts on its path.
.venv/repeng: | .venv/.ready
	$(BIN)/python -m pip install --quiet --no-deps --target $@ repeng==0.4.0 gguf==0.19.0 numpy==1.26.4 pandas==2.2.3 pytz tzdata
