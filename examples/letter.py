"""Letter recognition: test error falls after training error is 0, because the margins grow."""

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

from stagewise import AdaBoostClassifier, Tree, analyze


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(__doc__, argv, "train", "test", rounds=1000)
    (X, y), (X_test, y_test) = read_csv(args.train), read_csv(args.test)
    tree = Tree(max_depth=20, min_samples_leaf=3)
    model = AdaBoostClassifier(tree, n_estimators=args.rounds, random_state=0).fit(X, y)
    analysis = analyze(model, X, y, X_test, y_test)
    train, test = analysis.rounds["train_error"], analysis.rounds["test_error"]

    print_header("Round", "Training error", "Test error", "Margins ≤ 0.5", "Minimum margin")
    first_zero_error_round = int(np.argmin(train)) + 1
    for k in select_rounds(len(model), 1, first_zero_error_round, 20, 100):
        margins = analysis.margins(k)
        fractions = train[k - 1], test[k - 1], np.mean(margins <= 0.5)
        print_row(k, *(f"{fraction:.2%}" for fraction in fractions), f"{margins.min():.3f}")

    figure = create_figure(10.5, 4)
    left, right = figure.subplots(1, 2)
    plot_train_and_test(left, train, test)
    use_error_rate_axis(left)
    analysis.plot_margins(rounds=select_rounds(len(model), first_zero_error_round, 20), ax=right)
    right.set(xticks=np.linspace(0, 1, 5), xlim=(0, 1.02))
    save_figure(figure, args.output / "letter.png")


if __name__ == "__main__":
    main()
