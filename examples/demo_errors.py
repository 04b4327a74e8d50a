"""Plot the errors and training error bounds of the model that `stagewise demo` fits, for the README."""

import numpy as np
from common import create_figure, parse_arguments, save_figure, use_log_round_axis
from sklearn.datasets import load_breast_cancer

from stagewise import AdaBoostClassifier, Tree, analyze


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(__doc__, argv)
    data = load_breast_cancer()
    X, y = data.data, data.target_names[data.target]

    # The rows that the command holds out at seed 0: a random fifth of each class.
    shuffled = np.random.default_rng(0).permutation(len(y))
    is_test = np.zeros(len(y), dtype=bool)
    for label in data.target_names:
        rows = shuffled[y[shuffled] == label]
        is_test[rows[: round(len(rows) / 5)]] = True

    model = AdaBoostClassifier(Tree(max_depth=3), n_estimators=200, random_state=0).fit(
        X[~is_test], y[~is_test]
    )
    analysis = analyze(model, X[~is_test], y[~is_test], X[is_test], y[is_test])
    for bound in analysis.test_bounds():
        print(f"{bound.name}: {bound.text}")
    print(f"Held-out accuracy: {1 - analysis.rounds['test_error'][-1]:.4f}")

    figure = create_figure(7.5, 4)
    ax = figure.subplots()
    analysis.plot_errors(ax=ax)
    use_log_round_axis(ax)
    save_figure(figure, args.output / "demo-errors.png")


if __name__ == "__main__":
    main()
