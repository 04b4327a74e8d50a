"""Compare `shap_values` with the shap package's TreeExplainer, on the same trees and one thread."""

import argparse
from typing import Any

import numpy as np

import stagewise
from benchmarks.harness import (
    make_classification_data,
    measure_seconds,
    print_environment,
    print_header,
    print_row,
)


def create_shap_explainer(model: Any) -> Any:
    """Return a shap TreeExplainer for a classifier's ``decision_function``. Splits must be numeric."""
    import shap

    trees, scale = [], model.get_decision_transform(len(model)).scale
    for term in model.ensemble_.terms:
        nodes, (outputs, columns) = term.member.nodes, term.outputs(term.member.values)
        values = np.zeros((len(nodes), len(model.ensemble_.baseline)))
        np.put_along_axis(values, columns[:, None] + np.arange(outputs.shape[1]), outputs * scale, axis=1)
        left = np.where(nodes["left"], nodes["left"], -1)
        right = np.where(nodes["left"], left + 1, -1)
        trees.append(
            {
                "children_left": left,
                "children_right": right,
                "children_default": np.where(nodes["missing_left"], left, right),
                "features": nodes["feature"].copy(),
                "thresholds": nodes["threshold"].copy(),
                "values": values,
                "node_sample_weight": nodes["cover"].copy(),
            }
        )
    return shap.TreeExplainer({"trees": trees})


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_environment(("shap", "numba"))
    print_header(
        "Classes", "Depth", "Rows explained", "stagewise, s", "shap, s", "Speed-up", "Largest difference"
    )
    for n_classes, depth, n_rows in [
        (2, 1, 20_000),
        (2, 3, 5000),
        (2, 6, 1000),
        (2, 12, 100),
        (7, 6, 500),
        (2, 6, 1),
    ]:
        X, y = make_classification_data(20_000, 30, n_classes)
        model = stagewise.AdaBoostClassifier(stagewise.Tree(depth), n_estimators=100, n_jobs=1).fit(X, y)
        explainer, rows = create_shap_explainer(model), X[:n_rows].astype(np.float64)

        def compute_peer_values(explainer: Any = explainer, rows: Any = rows) -> Any:
            return explainer.shap_values(rows, check_additivity=False)

        max_difference = float(
            np.abs(stagewise.shap_values(model, rows).values - compute_peer_values()).max()
        )
        stagewise_seconds, peer_seconds = (
            measure_seconds(stagewise.shap_values, model, rows),
            measure_seconds(compute_peer_values),
        )
        print_row(
            n_classes,
            depth,
            f"{n_rows:,}",
            stagewise_seconds,
            peer_seconds,
            f"{peer_seconds / stagewise_seconds:.1f}x",
            max_difference,
        )


if __name__ == "__main__":
    main()
