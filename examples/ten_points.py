"""AdaBoost on ten points, round by round."""

import numpy as np
from common import create_figure, parse_arguments, print_header, print_row, save_figure

from stagewise import AdaBoostClassifier, Tree, analyze

X = np.array([(1, 5), (2, 2), (6, 8), (7, 9), (8, 7), (3, 1), (4, 6), (6, 5), (9, 8), (10, 2)])
y = np.repeat([1, -1], 5)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(__doc__, argv)
    model = AdaBoostClassifier(Tree(criterion="error"), n_estimators=3).fit(X, y)
    analysis = analyze(model, X, y)

    print_header("Round", "ε", "α", "Z", "∏Z", "exp(−2Σγ²)", "Training error")  # noqa: RUF001
    columns = ["error", "alpha", "z", "z_product", "edge_bound", "train_error"]
    for k in range(len(model)):
        print_row(k + 1, *(f"{analysis.rounds[name][k]:.3f}" for name in columns))

    figure = create_figure(10.5, 6.6)
    for k, axes in enumerate(figure.subplots(2, len(model)).T, start=1):
        analysis.plot_round(k, ax=axes)
    for ax in figure.axes[:-1]:
        if legend := ax.get_legend():
            legend.remove()
    save_figure(figure, args.output / "ten-points.png")


if __name__ == "__main__":
    main()
