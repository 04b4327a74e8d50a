"""Dota 2 match results: training and test error for trees of depth 8 to 12."""

import numpy as np
from common import (
    create_figure,
    parse_arguments,
    print_header,
    print_row,
    read_csv,
    save_figure,
    style_axes,
    use_error_rate_axis,
)
from matplotlib import colormaps

from stagewise import AdaBoostClassifier, Tree, analyze

DEPTHS = range(8, 13)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(__doc__, argv, "train", "test", rounds=200)
    (X, y), (X_test, y_test) = read_csv(args.train), read_csv(args.test)

    figure = create_figure(10.5, 4)
    left, right = figure.subplots(1, 2, sharex=True)
    print_header("Depth", "Training error", "Test error", "Minimum test error", "At round")
    for depth, color in zip(DEPTHS, colormaps["viridis"](np.linspace(0, 0.85, len(DEPTHS))), strict=True):
        model = AdaBoostClassifier(Tree(max_depth=depth), n_estimators=args.rounds, random_state=0).fit(X, y)
        rounds = analyze(model, X, y, X_test, y_test).rounds
        train, test = rounds["train_error"], rounds["test_error"]
        print_row(depth, f"{train[-1]:.1%}", f"{test[-1]:.1%}", f"{test.min():.1%}", test.argmin() + 1)
        left.plot(rounds["round"], train, color=color, label=f"Depth {depth}")
        right.plot(rounds["round"], test, color=color, linewidth=1.2)
    shallow = AdaBoostClassifier(Tree(max_depth=3), n_estimators=args.rounds, random_state=0).fit(X, y)
    print(f"Test error at depth 3: {1 - shallow.score(X_test, y_test):.1%}")
    print(f"Test error of the majority class: {np.mean(y_test != np.median(y)):.1%}")

    left.set(title="Training error", ylim=(0, None))
    right.set(title="Test error, on a finer scale")
    for ax in (left, right):
        ax.set(xlabel="Round")
        use_error_rate_axis(ax)
    left.legend(frameon=False, fontsize=9, loc="lower left")
    style_axes(left, right)
    save_figure(figure, args.output / "dota2.png")


if __name__ == "__main__":
    main()
