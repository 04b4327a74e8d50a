"""Cleveland heart disease: few rows and noisy labels, so boosting overfits."""

import numpy as np
from common import (
    create_figure,
    parse_arguments,
    plot_train_and_test,
    print_header,
    print_row,
    read_csv,
    save_figure,
    select_rounds,
    use_error_rate_axis,
)
from matplotlib.ticker import StrMethodFormatter
from sklearn.model_selection import RepeatedStratifiedKFold

from stagewise import AdaBoostClassifier, analyze

CURVE_NAMES = ("train_error", "test_error", "loss", "test_loss")


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(__doc__, argv, "data", rounds=1000)
    X, grade = read_csv(args.data)
    y = grade > 0

    # One held-out fifth is 60 rows, far too few to show a trend, so the curves are means over many.
    folds = []
    for train, test in RepeatedStratifiedKFold(n_splits=5, n_repeats=10, random_state=0).split(X, y):
        model = AdaBoostClassifier(n_estimators=args.rounds, probability="posterior", random_state=0)
        model.fit(X[train], y[train])
        folds.append(analyze(model, X[train], y[train], X[test], y[test]).rounds)
    n_rounds = min(len(fold["round"]) for fold in folds)
    mean = {name: np.mean([fold[name][:n_rounds] for fold in folds], axis=0) for name in CURVE_NAMES}

    print_header("Round", "Training error", "Test error", "Training loss", "Test loss")
    for k in select_rounds(n_rounds, 1, int(np.argmin(mean["test_error"])) + 1, 10, 100):
        train_error, test_error, loss, test_loss = (mean[name][k - 1] for name in CURVE_NAMES)
        print_row(k, f"{train_error:.1%}", f"{test_error:.1%}", f"{loss:.2f}", f"{test_loss:.2f}")

    figure = create_figure(10.5, 4)
    errors, losses = figure.subplots(1, 2, sharex=True)
    plot_train_and_test(errors, mean["train_error"], mean["test_error"])
    use_error_rate_axis(errors)
    errors.set(ylim=(0, None))
    plot_train_and_test(losses, mean["loss"], mean["test_loss"])
    losses.set(ylabel="Exponential loss", yscale="log")
    losses.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    save_figure(figure, args.output / "heart.png")


if __name__ == "__main__":
    main()
