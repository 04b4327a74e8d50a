"""A loss or a metric that is added to its registry works everywhere."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import stagewise
from stagewise.cli.algorithms import list_choices, read_loss_names
from stagewise.cli.main import main
from stagewise.model.output_transform import OutputTransform
from stagewise.objectives import losses, metrics
from stagewise.runtime.maths import log
from stagewise.runtime.simd import splat


def compute_gamma_derivatives(y, score, inverse_mean, parameter):
    ratio = y * inverse_mean
    return ratio - log(ratio) - 1.0, splat(1.0), ratio - 1.0, ratio


def negate_score(y, score):
    return 0.0 - score


def compute_square_derivatives(y, score, exponential, parameter):
    residual = 2.0 * y - 1.0 - score
    return residual * residual, splat(1.0), residual, splat(1.0)


def register_extensions():
    @losses.register_loss("own_gamma", compute_gamma_derivatives, negate_score)
    class GammaLoss(losses.Loss):
        title, link = "Half gamma deviance", OutputTransform(link="exp")

        def compute_baseline(self, buffer):
            return np.log([np.average(buffer.y, weights=buffer.weights)])

    @losses.register_loss("square_margin", compute_square_derivatives)
    class SquareMarginLoss(losses.Loss):
        title, is_classification, is_binary_only, has_hessian = "Square margin", True, True, False

        def compute_baseline(self, buffer):
            return np.zeros(1)

    @metrics.register_metric("max_error", "Maximum error", "regression", "minimize")
    def compute_max_error(rows):
        return np.abs(rows.predicted - rows.y).max()


def run_command(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def check_estimators(X, y):
    import onnxruntime

    model = stagewise.GradientBoostingRegressor(loss="own_gamma", n_estimators=30).fit(X, y)
    ratios = y / (expected := model.predict(X))
    assert np.abs(ratios - 1).mean() < 0.2
    analysis = stagewise.analyze(model, X, y)
    assert analysis.rounds["loss"][-1] == pytest.approx(np.mean(ratios - np.log(ratios) - 1))
    model.save("python.model")
    np.testing.assert_array_equal(stagewise.load("python.model").predict(X), expected)
    session = onnxruntime.InferenceSession(stagewise.to_onnx(model).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"X": X})[0].ravel(), expected, rtol=1e-6)

    model = stagewise.GradientBoostingClassifier(loss="square_margin", n_estimators=5).fit(X, y > 1)
    analysis = stagewise.analyze(model, X, y > 1)
    assert (analysis.loss_name, analysis.trained_on_rows) == ("Square margin", True)
    residuals = np.where(y > 1, 1, -1) - model.decision_function(X)
    assert analysis.rounds["loss"][-1] == pytest.approx(np.mean(residuals**2))


def check_commands(X, y):
    np.savetxt("data.csv", np.column_stack([X, y]), "%.4f", ",", header="a,b,y", comments="")
    fit = "fit data.csv --algorithm newton --loss own_gamma --rounds 5"
    assert "Maximum error" in run_command(f"{fit} -o model --report report.html")
    report = Path("report.html").read_text(encoding="utf-8")
    assert "Maximum error" in report
    assert "Half gamma deviance" in report
    assert json.loads(run_command(f"{fit} --json"))["metrics"]["max_error"] > 0
    assert "Maximum error" in run_command("evaluate model data.csv")
    predicted = np.array(run_command("predict model data.csv").split()[1:], float)
    result = json.loads(run_command("evaluate model data.csv --json"))
    assert result["metrics"]["max_error"] == pytest.approx(np.abs(predicted - y).max(), abs=1e-3)


def test_registered_losses_and_metrics_work_in_estimators_and_commands(tmp_path):
    # In a new process, so that they are registered before the estimators are imported, as built-in ones are.
    subprocess.run([sys.executable, __file__], cwd=tmp_path, check=True)


def test_help_lists_every_loss_and_imports_neither_numpy_nor_numba():
    assert sorted(read_loss_names()) == sorted(list_choices("loss"))
    arguments = [sys.executable, "-X", "importtime", "-m", "stagewise", "fit", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in losses.LOSSES)
    assert not {"numpy", "numba"} & set(result.stderr.split())


if __name__ == "__main__":
    register_extensions()
    features = np.random.default_rng(0).normal(size=(200, 2))
    check_estimators(features, np.exp(features[:, 0] / 2))
    check_commands(features, np.exp(features[:, 0] / 2))
