PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test test-slow lint docs install bench bench-agents bench-algorithms bench-gradients bench-gpu bench-guard bench-race bench-scaling bench-show

demo: $(READY)
	$(BIN)/kleash demo $(ARGS)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/python .ci/import_order.py

docs: $(READY)
	$(BIN)/python docs/make_settings.py

bench: $(READY)
	$(BIN)/python benchmarks/speed/run.py $(ARGS)

bench-agents: $(READY)
	$(BIN)/python benchmarks/episodes.py $(ARGS)

bench-algorithms: $(READY)
	$(BIN)/python benchmarks/closed_form.py $(ARGS)

bench-gradients: $(READY)
	$(BIN)/python benchmarks/speed/gradients.py

bench-gpu: $(READY)
	$(BIN)/python benchmarks/speed/gpu.py $(ARGS)

bench-guard: $(READY)
	$(BIN)/python benchmarks/guard/audits.py
	$(BIN)/python benchmarks/guard/without_judge.py
	$(BIN)/python benchmarks/guard/with_judge.py $(ARGS)

bench-race: $(READY)
	$(BIN)/python benchmarks/speed/race.py

bench-scaling: $(READY)
	$(BIN)/python benchmarks/scaling.py

bench-show: $(READY)
	$(BIN)/python benchmarks/show.py

install: $(READY)

# torch goes in first and alone, so that pip settings which point at a CPU build apply to it.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kleash needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
