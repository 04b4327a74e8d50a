# Every target installs what it needs into .venv; Python 3.14 or later and make are enough.
# The version in .python-version comes first: ONNX Runtime (tests) and CatBoost (benchmarks) have no build for 3.15.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: demo test bounds lint bench

demo: .venv/.base
	$(BIN)/stagewise demo --report report.html

test: .venv/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup

# The kernels' tests again, with every array access checked.
bounds: .venv/.test
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.venv/checked-kernels $(BIN)/python -m pytest -n auto --maxprocesses 4 \
		tests/runtime tests/data tests/tree tests/model tests/boosting tests/analysis/test_shap.py \
		tests/robustness/test_extreme_inputs.py tests/cluster/test_same_model.py --dist loadgroup

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

bench: .venv/.bench
	for name in adaboost matrix; do $(BIN)/python -m benchmarks.$$name $(if $(DATA),--data $(DATA)) || exit; done
	for name in family prediction scaling threads startup command explanations report cluster; do \
		$(BIN)/python -m benchmarks.$$name || exit; done
	for name in $(if $(DATA),auto gam calibration published); do $(BIN)/python -m benchmarks.$$name --data $(DATA) || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.test .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
