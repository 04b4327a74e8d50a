"""On simulated rows whose probabilities are known, AdaBoost's score F approaches half the log-odds."""

import numpy as np
from common import (
    BLUE,
    GREY,
    create_figure,
    parse_arguments,
    print_header,
    print_row,
    save_figure,
    select_rounds,
    style_axes,
)
from numpy.typing import NDArray
from scipy.special import expit

from stagewise import AdaBoostClassifier

ROW_COUNTS = (500, 5_000, 50_000)
GRID = np.linspace(-3, 3, 601)


def compute_half_logit(x: NDArray) -> NDArray:
    """Return the true score, ½ ln(p / (1 − p))."""
    return np.sin(1.5 * x) + x / 4


def compute_raw_score(model: AdaBoostClassifier, x: NDArray) -> NDArray:
    """Return F = Σαh. As in scikit-learn, `decision_function` is 2F / Σα and an estimator weight is 2α."""
    alphas = model.estimator_weights_ / 2
    return model.decision_function(x[:, None]) * alphas.sum() / 2


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(__doc__, argv, rounds=300)
    rng = np.random.default_rng(0)
    round_counts = select_rounds(args.rounds, 3, 30)

    figure = create_figure(10.5, 3.6)
    axes = figure.subplots(1, len(ROW_COUNTS), sharey=True)
    print_header("Rows", *(f"{k} rounds" for k in round_counts))
    for n_rows, ax in zip(ROW_COUNTS, axes, strict=True):
        x = rng.uniform(GRID[0], GRID[-1], n_rows)
        y = rng.random(n_rows) < expit(2 * compute_half_logit(x))
        model = AdaBoostClassifier(n_estimators=args.rounds, random_state=0).fit(x[:, None], y)
        errors = (
            compute_raw_score(model.truncated(k), GRID) - compute_half_logit(GRID) for k in round_counts
        )
        print_row(f"{n_rows:,}", *(f"{np.sqrt(np.mean(error**2)):.3f}" for error in errors))

        ax.plot(
            GRID,
            compute_raw_score(model, GRID),
            color=BLUE,
            linewidth=1.3,
            label=f"F after {len(model)} stumps",
        )
        ax.plot(GRID, compute_half_logit(GRID), color=GREY, linestyle="--", label="True ½ logit")
        ax.set(title=f"{n_rows:,} rows", xlabel="x")
    axes[0].set(ylabel="Score")
    axes[-1].legend(frameon=False, fontsize=9, loc="lower right")
    style_axes(*axes)
    save_figure(figure, args.output / "half-logit.png")


if __name__ == "__main__":
    main()
