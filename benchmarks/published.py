"""Compare test errors with published ones. Tree parameters are chosen on the training rows alone."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.datasets import make_hastie_10_2
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import ParameterGrid, StratifiedKFold, cross_val_score

from benchmarks.data import load_split
from benchmarks.harness import create_parser, print_header, print_row
from stagewise import AdaBoostClassifier, Tree


class PublishedErrors(NamedTuple):
    """Each source's test error in percent by number of rounds, and our upper limit at `N_ROUNDS`."""

    samme: dict[int, float]
    c45: dict[int, float]
    max_error: float


# SAMME: Zhu, Rosset, Zou and Hastie (2006). Boosted C4.5: Schapire, Freund, Bartlett and Lee (1998).
PUBLISHED = {
    "letter": PublishedErrors({200: 2.6, 400: 2.4, 600: 2.3}, {5: 8.4, 100: 3.3, 1000: 3.1}, 2.8),
    "pendigits": PublishedErrors({200: 2.5, 400: 2.5, 600: 2.5}, {}, 2.8),
    "satimage": PublishedErrors({200: 8.6, 400: 8.2, 600: 8.5}, {}, 9.0),
}
N_ROUNDS = 600
GRID = {
    "max_depth": [10, 20],
    "min_samples_leaf": [1, 3],
    "max_features": [None, "sqrt"],
    "splitter": ["best", "random"],
}
SEARCH_ROUNDS, N_FOLDS = 100, 3

# Hastie, Tibshirani and Friedman's figure 10.2, by our algorithm and number of stumps.
HASTIE = {("SAMME", 1): 45.8, ("SAMME", 400): 5.8, ("SAMME.R", 400): 5.8, ("gentle", 400): 5.8}
HASTIE_TRAIN, HASTIE_TEST, HASTIE_DRAWS = 2_000, 10_000, 5


def create_model(tree: Tree, rounds: int, algorithm: str = "SAMME") -> AdaBoostClassifier:
    """Return an AdaBoost classifier without calibration, which does not affect `predict`."""
    return AdaBoostClassifier(
        tree, n_estimators=rounds, algorithm=algorithm, probability="posterior", random_state=0
    )


def choose_tree(X: Any, y: Any) -> tuple[dict[str, Any], float]:
    """Return the parameters in `GRID` with the lowest cross-validated error, and that error in percent."""
    folds, grid = StratifiedKFold(N_FOLDS, shuffle=True, random_state=0), list(ParameterGrid(GRID))
    # A configuration that stops early is ranked by its error, like any other.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        accuracies = [
            cross_val_score(
                create_model(Tree(**parameters), SEARCH_ROUNDS), X, y, cv=folds, error_score="raise"
            ).mean()
            for parameters in grid
        ]
    best = int(np.argmax(accuracies))
    return grid[best], 100 * (1 - accuracies[best])


def benchmark_real_data(data_directory: Path) -> None:
    """Print every choice of tree, and only then score the test rows."""
    splits, trees = {name: load_split(data_directory, name) for name in PUBLISHED}, {}
    print_header("Data", *(f"`{parameter}`" for parameter in GRID), "Cross-validated error, %")
    for name, split in splits.items():
        tree_parameters, error = choose_tree(split.X_train.to_numpy(), split.y_train)
        trees[name] = Tree(**tree_parameters)
        print_row(name, *(tree_parameters[parameter] for parameter in GRID), f"{error:.2f}")

    print_header("Data", "Rounds", "Published, %", "Published method", "stagewise, %", "Upper limit, %")
    for name, split in splits.items():
        published = PUBLISHED[name]
        model = create_model(trees[name], max(N_ROUNDS, *published.samme, *published.c45))
        model.fit(split.X_train, split.y_train)
        errors = [100 * np.mean(labels != split.y_test) for labels in model.staged_predict(split.X_test)]
        for method, published_errors in {"SAMME": published.samme, "boosted C4.5": published.c45}.items():
            for rounds, published_error in published_errors.items():
                n_fitted_rounds = min(rounds, len(model))
                error, limit = errors[n_fitted_rounds - 1], ""
                if rounds == N_ROUNDS:
                    is_exceeded = error > published.max_error + 1e-9
                    limit = f"{published.max_error}{' (exceeded)' if is_exceeded else ''}"
                note = f" (stopped at {n_fitted_rounds})" if n_fitted_rounds < rounds else ""
                print_row(name, f"{rounds:,}", f"{published_error:.1f}", method, f"{error:.2f}{note}", limit)


def benchmark_nested_spheres() -> None:
    """Print the errors of stumps on `make_hastie_10_2`, over several draws of the data."""
    draws = [make_hastie_10_2(HASTIE_TRAIN + HASTIE_TEST, random_state=seed) for seed in range(HASTIE_DRAWS)]
    print_header("`algorithm`", "Stumps", "Published, %", "stagewise, mean %", "Range, %")
    for (algorithm, rounds), published_error in HASTIE.items():
        errors = []
        for X, y in draws:
            model = create_model(Tree(), rounds, algorithm).fit(X[:HASTIE_TRAIN], y[:HASTIE_TRAIN])
            errors.append(100 * (1 - model.score(X[HASTIE_TRAIN:], y[HASTIE_TRAIN:])))
        print_row(
            algorithm,
            rounds,
            published_error,
            f"{np.mean(errors):.2f}",
            f"{min(errors):.2f} to {max(errors):.2f}",
        )


def main() -> None:
    """Print the tables."""
    data_directory = create_parser(__doc__).parse_args().data
    if data_directory is not None:
        benchmark_real_data(data_directory)
    benchmark_nested_spheres()


if __name__ == "__main__":
    main()
