"""`stagewise compile` leaves nothing to compile later."""

import gc
import json
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import polars as pl
from click.testing import CliRunner
from numba.extending import is_jitted
from scipy import sparse

import stagewise
from stagewise.cli import precompile
from stagewise.cli.main import main
from stagewise.runtime.cache import iterate_globals
from stagewise.runtime.kernel import list_kernels


def list_jit_functions():
    dispatchers = (item for item in gc.get_objects() if is_jitted(item) and item.targetoptions.get("nogil"))
    return [item for item in dispatchers if item.py_func.__module__.startswith("stagewise.")]


def list_specializations():
    functions = {f"{item.__name__}{types}" for item in list_jit_functions() for types in item.signatures}
    return functions | {kernel.symbol for kernel in list_kernels()}


def find_uncompiled_functions():
    functions = list_jit_functions()
    callees = {id(value) for item in functions if item.signatures for value in iterate_globals(item.py_func)}
    return [item.__name__ for item in functions if not item.signatures and id(item) not in callees]


def run_other_workload():
    """Use inputs and options that the command's own workload does not."""
    random = np.random.default_rng(1)
    values = random.integers(-9, 9, (400, 6))
    classes, targets = (values[:, 0] > 0) + (values[:, 1] > 3) * 1, values[:, 0] + random.random(400)
    read_only, frame = values / 3, pd.DataFrame({"text": list("abcde") * 80, "number": values[:, 0]})
    for array in (read_only, classes, targets):
        array.setflags(write=False)
    matrices = [values, read_only, read_only[:, ::2], read_only[:, :1], sparse.coo_array(values), frame]
    for X in (*matrices, pl.DataFrame(read_only)):
        for model, y in [
            (stagewise.AdaBoostClassifier(stagewise.Tree(max_depth=None, min_samples_leaf=2)), classes),
            (stagewise.AdaBoostClassifier(algorithm="MH"), values[:, :3] > 0),
            (stagewise.LogitBoostClassifier(stagewise.Linear()), classes),
            (stagewise.GradientBoostingClassifier(loss="exponential", max_bins=None), classes > 0),
            (stagewise.GradientBoostingRegressor(loss="huber", subsample=0.5, max_features=0.5), targets),
            (stagewise.AdaBoostRegressor(stagewise.Tree(splitter="random"), loss="square"), targets),
        ]:
            model.set_params(n_estimators=5).fit(X, y, np.arange(400)).score(X, y)
            stagewise.analyze(model, X, y)
    shops = frame.assign(shop=[f"shop {index % 300}" for index in range(400)])
    for X, model, y in [
        (shops, stagewise.GAMBoostClassifier(), classes),
        (read_only, stagewise.GAMBoostRegressor(monotonic_cst=[1, 0, 0, 0, 0, 0]), targets),
    ]:
        stagewise.shap_values(model.fit(X, y), X)
    stagewise.shap_values(stagewise.AutoBoostClassifier(time_limit=0.5).fit(frame, classes), frame)


def report_coverage():
    assert CliRunner().invoke(main, ["compile"], catch_exceptions=False).exit_code == 0
    uncompiled, before = find_uncompiled_functions(), list_specializations()
    with warnings.catch_warnings(action="ignore"):
        run_other_workload()
    print(json.dumps([len(before), uncompiled, sorted(list_specializations() - before)]))


def test_compile_covers_every_function_and_argument_type():
    # In a new process, since other tests compile functions too.
    run = subprocess.run([sys.executable, __file__], stdout=subprocess.PIPE, check=True)
    count, uncompiled, compiled_later = json.loads(run.stdout)
    assert count > 100
    assert (uncompiled, compiled_later) == ([], [])


def test_compile_fails_if_the_cache_is_not_writable(run_command, monkeypatch):
    monkeypatch.setattr(precompile, "get_storage_errors", lambda: ["No space left on device"])
    assert "No space left on device. Set NUMBA_CACHE_DIR" in run_command("compile", 2).stderr


if __name__ == "__main__":
    report_coverage()
