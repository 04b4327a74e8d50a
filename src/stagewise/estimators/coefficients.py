"""The coefficients of an ensemble of linear weak learners, whose sum is one linear model."""

from typing import Any

import numpy as np

from stagewise.data.categories import MAX_CATEGORIES, SHARED_CODE
from stagewise.data.derived import CategoryStatistic
from stagewise.estimators.fitted import EnsembleEstimator
from stagewise.model.linear import LinearTerm
from stagewise.model.terms import Term
from stagewise.runtime.span import Floats


class LinearCoefficients(EnsembleEstimator):
    """Attributes that exist when the weak learner is `Linear`.

    Their shapes are those of scikit-learn's linear models: a classifier's have an axis for its scores.
    Without categories or missing values, the scores are ``X @ coef_.T + intercept_``.
    """

    def _list_linear_terms(self) -> list[tuple[int, Term, LinearTerm]]:
        rounds = enumerate(self.get_ensemble().rounds)
        linear_terms: list[Any] = [
            (round_index, term, term.member) for round_index, terms in rounds for term in terms
        ]
        if not all(isinstance(member, LinearTerm) for *_, member in linear_terms):
            raise AttributeError("Only a model whose weak learner is Linear() has coefficients.")
        derived = self.schema_.get_derived_columns()
        for feature in (derived[linear.feature] for *_, linear in linear_terms if linear.feature in derived):
            if not isinstance(feature, CategoryStatistic) or len(feature.sources) > 1:
                raise AttributeError(
                    "The model has no coefficients, since it is not linear in the columns of X: it uses the "
                    f'derived feature "{feature.get_name(self.schema_.get_column_names())}".'
                )
        return linear_terms

    def _drop_score_axis(self, by_score: Floats, axis: int) -> Any:
        """Remove the ``axis`` of length n_scores for a regressor, as scikit-learn does."""
        return by_score if hasattr(self, "classes_") else by_score.take(0, axis)

    def _sum_slopes(self, by_round: bool) -> Floats:
        """Return the cumulative slopes, shape (n_rounds if by_round else 1, n_scores, n_encoded_features)."""
        score_count = len(self.get_ensemble().baseline)
        slopes = np.zeros((len(self) if by_round else 1, score_count, self.schema_.n_encoded_features))
        for round_index, term, linear in self._list_linear_terms():
            slopes[round_index * by_round, term.column, linear.feature] += (
                term.step * linear.slope * (linear.category < 0)
            )
        return slopes.cumsum(axis=0)

    @property
    def coef_(self) -> Floats:
        """Each feature's slope, shape (n_features,); 0 for a column of categories."""
        return self._drop_score_axis(self._sum_slopes(False)[0, :, : self.n_features_in_], 0)

    @property
    def coef_path_(self) -> Floats:
        """``coef_`` after each round, shape (n_rounds, n_features)."""
        return self._drop_score_axis(self._sum_slopes(True)[..., : self.n_features_in_], 1)

    @property
    def intercept_path_(self) -> Floats:
        """``intercept_`` after each round, shape (n_rounds,)."""
        intercepts = np.zeros((len(self), len(self.ensemble_.baseline)))
        for round_index, term, linear in self._list_linear_terms():
            intercepts[round_index, term.column] += term.step * (
                linear.intercept - linear.slope * linear.feature_mean
            )
        return self._drop_score_axis(self.ensemble_.baseline + intercepts.cumsum(axis=0), 1)

    @property
    def intercept_(self) -> Any:
        """The prediction where every numeric feature is 0 and every category is missing."""
        return self.intercept_path_[-1]

    @property
    def category_coef_(self) -> dict[Any, dict[str, Any]]:
        """For each column of categories, by name or else by index, what each category adds."""
        linear_terms, schema = self._list_linear_terms(), self.schema_
        score_count, statistic_slopes = len(self.ensemble_.baseline), self._sum_slopes(False)[0].T
        slopes = {feature: np.zeros((MAX_CATEGORIES, score_count)) for feature in schema.categories}
        for _, term, linear in linear_terms:
            if linear.category >= 0:
                slopes[linear.feature][linear.category, term.column] += term.step * linear.slope
        effects = {  # by full code; rare categories share the indicator of `SHARED_CODE`
            feature: slopes[feature][np.minimum(np.arange(schema.count_codes(feature)), SHARED_CODE)]
            for feature in schema.categories
        }
        for column, statistic in schema.get_derived_columns().items():
            if isinstance(statistic, CategoryStatistic):
                # Encoding rounds to float32. A missing category's statistic is 0, as `intercept_` assumes.
                values = statistic.values[: len(effects[statistic.source])].astype(np.float32)
                effects[statistic.source] += np.outer(values, statistic_slopes[column])
        effects = {feature: self._drop_score_axis(table, 1) for feature, table in effects.items()}
        return {
            feature if schema.names is None else schema.names[feature]: {
                category: effects[feature][code] for category, code in codes.items()
            }
            for feature, codes in schema.categories.items()
        }
