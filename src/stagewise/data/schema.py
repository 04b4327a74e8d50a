"""The training columns, by which Python, the command line and ONNX all encode rows as a matrix."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from stagewise.data.categories import (
    MAX_CATEGORIES,
    SHARED_CODE,
    UNSEEN_CODE,
    CategoryMatcher,
    assign_codes,
    normalize_text,
)
from stagewise.data.column_types import (
    MISSING,
    NUMBER,
    VALUE_PREFIX,
    VERBATIM_TEXT,
    ColumnType,
    parse_numeric_markers,
)
from stagewise.data.columns import (
    Column,
    DictionaryColumn,
    TemporalColumn,
    as_dictionary_column,
    read_array,
    read_series,
)
from stagewise.data.containers import (
    check_columns,
    convert_numeric_frame,
    has_feature_names,
    is_numeric_table,
    open_table,
)
from stagewise.data.derived import (
    DerivedFeature,
    SourceColumns,
    TextScore,
    append_columns,
    compute_derived_values,
)
from stagewise.data.matrix import Matrix, as_dense_matrix, as_sparse_matrix, check_finite, select_float_dtype
from stagewise.data.text_columns import infer_text_types, parse_text, warn_caller

Counts = dict[int, Counter[str]]
"""For each text or categorical column, the row count of each distinct value."""


_MIN_UNSEEN_FRACTION = 0.9
_MIN_UNSEEN_ROWS = 2


class UnseenCategoriesWarning(UserWarning):
    """Nearly all the values of a categorical column were absent from the training data."""


@dataclass(frozen=True)
class Schema:
    """The columns that a model was trained on.

    Attributes
    ----------
    n_features : int
    names : tuple of str, or None
        None unless the table was a data frame whose column names were all strings.
    categories : dict
        For the index of each text or categorical column, the code of each spelling seen in training.
        Categories that are numbers are spelled as text.
    types : dict
        The `ColumnType` by column index, where it is not the default that `get_type` returns.
    missing_markers : tuple of str
        The user-defined missing-value markers.
    source_columns : tuple of str
        Every column of the training file, in order. Empty if the model was not fitted to a file.
    target_name : str
        The target's name among `source_columns`.
    derived : tuple of DerivedFeature, or None
        The features that `encode` appends. Until a fit sets this, it is None, and `encode` returns the full
        code of every category instead of limiting it to `SHARED_CODE`.
    free_text : tuple of int
        The high-cardinality columns of free text. Only their repeated values have codes.

    Examples
    --------
    >>> schema = Schema.infer([[1.5, "red"], [2.0, "blue"]])
    >>> schema.encode([[None, "red"], [3, "green"]])
    array([[nan,  1.],
           [ 3., nan]])
    """

    n_features: int
    names: tuple[str, ...] | None = None
    categories: dict[int, dict[str, int]] = field(default_factory=dict)
    types: dict[int, ColumnType] = field(default_factory=dict)
    missing_markers: tuple[str, ...] = ()
    source_columns: tuple[str, ...] = ()
    target_name: str = ""
    derived: tuple[DerivedFeature, ...] | None = None
    free_text: tuple[int, ...] = ()

    @property
    def n_encoded_features(self) -> int:
        """The number of columns that `encode` returns: the user's, followed by the derived ones."""
        return self.n_features + sum(feature.width for feature in self.derived or ())

    @cached_property
    def high_cardinality_columns(self) -> list[int]:
        """The indices of the columns with more categories than a tree can split on."""
        return [
            index
            for index in self.categories
            if index in self.free_text or self.count_codes(index) > MAX_CATEGORIES
        ]

    def count_codes(self, index: int) -> int:
        """Return one more than the highest code of the categorical column `index`."""
        return max(self.categories[index].values(), default=-1) + 1

    def get_column_names(self) -> list[str]:
        """Return the names of the user's columns, or x0, x1 and so on if they had none."""
        return list(self.names or (f"x{index}" for index in range(self.n_features)))

    def get_encoded_names(self) -> list[str]:
        """Return a name for each column that `encode` returns."""
        names = self.get_column_names()
        return names + [
            feature.get_name(names) for feature in self.derived or () for _ in range(feature.width)
        ]

    def get_derived_columns(self) -> dict[int, DerivedFeature]:
        """Return the feature that computes each derived column, by that column's index in `encode`."""
        features = (feature for feature in self.derived or () for _ in range(feature.width))
        return dict(enumerate(features, self.n_features))

    def credit_sources(self, values: NDArray[Any], axis: int = 0) -> NDArray[Any]:
        """Return `values` by encoded column as values by user's column, along `axis`.

        A derived feature's value, such as a gain or a SHAP value, is divided equally among its sources.
        """
        if not self.derived:
            return values
        values = np.moveaxis(values, axis, 0)
        result, start = values[: self.n_features].copy(), self.n_features
        for feature in self.derived:
            total = values[start : (start := start + feature.width)].sum(axis=0)
            for source in feature.sources:
                result[source] += total / len(feature.sources)
        return np.moveaxis(result, 0, axis)

    @property
    def is_categorical(self) -> NDArray[np.bool_]:
        """Whether each column holds category codes, shape (n_features,)."""
        mask = np.zeros(self.n_features, np.bool_)
        mask[list(self.categories)] = True
        return mask

    @property
    def is_numeric(self) -> NDArray[np.bool_]:
        """Whether each column holds plain numbers, and not categories or seconds, shape (n_features,)."""
        mask = ~self.is_categorical
        mask[[index for index, column_type in self.types.items() if column_type.kind != "number"]] = False
        return mask

    @classmethod
    def infer(cls, X: Any, sample_weight: NDArray[Any] | None = None) -> Schema:
        """Return the schema of a table. Rows of zero weight contribute no categories."""
        return cls.infer_and_encode(X, sample_weight)[0]

    @classmethod
    def infer_and_encode(
        cls, X: Any, sample_weight: NDArray[Any] | None = None, *, parse_strings: bool = True
    ) -> tuple[Schema, Matrix]:
        """Return the schema of a table and its matrix. Unless `parse_strings`, all text is categorical."""
        schema, table, columns, counts = cls._scan_table(X, sample_weight)
        if columns is None:
            return schema, schema._encode_numeric_table(table)
        # An array of strings cannot declare its numeric columns, so it is always parsed.
        is_string_array = isinstance(table, np.ndarray) and table.dtype.kind in "SUT"
        schema = schema.with_categories(counts, parse_strings=parse_strings or is_string_array)
        return schema, schema._encode_columns(columns, warn_unseen=False)

    @classmethod
    def scan_partition(cls, X: Any, sample_weight: NDArray[Any] | None) -> tuple[Schema, Counts]:
        """Return one partition's names and declared types, and its counts for `with_categories`."""
        schema, _, _, counts = cls._scan_table(X, sample_weight)
        return schema, {index: counter for index, counter in counts.items() if counter}

    def with_categories(self, counts: Counts, *, parse_strings: bool = True) -> Schema:
        """Return the final schema, given the `counts` of the whole table.

        A column of `counts` is categorical unless it has no declared type and its text can be parsed.
        """
        undeclared = {
            index: list(counts[index]) for index in sorted(counts) if self.types.get(index) != VERBATIM_TEXT
        }
        # A temporal column with missing-value markers holds seconds, and keeps its temporal type.
        parsed = infer_text_types(undeclared, self.describe_column) if parse_strings else {}
        categories = {index: assign_codes(counts[index]) for index in sorted(counts) if index not in parsed}
        types = {
            index: column_type
            for index, column_type in (parsed | self.types).items()
            if index not in categories and column_type not in (NUMBER, VERBATIM_TEXT)
        }
        return replace(self, categories=categories, types=types)

    def with_file_schema(self, file_schema: Mapping[str, Any]) -> Schema:
        """Return this schema with the types and columns of a training file's `TableSchema.to_dict()`."""
        columns = file_schema["features"]
        if tuple(column["name"] for column in columns) != self.names:
            raise ValueError("file_schema describes other features than the model's.")
        types = {index: ColumnType(column["kind"], column["style"]) for index, column in enumerate(columns)}
        return replace(
            self,
            types={index: column_type for index, column_type in types.items() if column_type != NUMBER},
            missing_markers=tuple(file_schema["missing"]),
            source_columns=tuple(file_schema["columns"]),
            target_name=file_schema["target"]["column"]["name"],
        )

    def get_type(self, index: int) -> ColumnType:
        """Return the type of column `index`."""
        return self.types.get(index) or (VERBATIM_TEXT if index in self.categories else NUMBER)

    def get_text_markers(self, index: int) -> list[str]:
        """Return the missing-value markers of categorical column `index`, as its training file was read."""
        return [*self.missing_markers, *(() if self.get_type(index) == VERBATIM_TEXT else sorted(MISSING))]

    def get_matcher(self, index: int) -> CategoryMatcher:
        """Return the matcher of categorical column `index`, which is built on first use."""
        if index not in self._matchers:
            self._matchers[index] = CategoryMatcher(self.categories[index])
        return self._matchers[index]

    @cached_property
    def _matchers(self) -> dict[int, CategoryMatcher]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        cached = ("_matchers", "high_cardinality_columns", "plain_row_shape")
        return {name: value for name, value in vars(self).items() if name not in cached}

    @classmethod
    def _scan_table(cls, X: Any, sample_weight: Any) -> tuple[Schema, Any, list[Column] | None, Counts]:
        """Return a schema with only the declared types, the opened table, its columns and their counts.

        The columns are None if the table is numeric. Rows of zero `sample_weight` are not counted.
        """
        table, header = open_table(X)
        n_rows, n_features = table.shape
        schema = cls(n_features, header if header is not None and has_feature_names(X) else None)
        if is_numeric_table(table):
            return schema, table, None, {}

        if sample_weight is not None and np.shape(sample_weight) != (n_rows,):
            raise ValueError(f"sample_weight has shape {np.shape(sample_weight)}, but X has {n_rows} rows.")
        counted_rows = slice(None) if sample_weight is None else np.asarray(sample_weight) > 0
        columns, counts = list(schema._read_columns(table)), {}
        for index, column in enumerate(columns):
            if isinstance(column, DictionaryColumn | TemporalColumn) and column.kind:
                schema.types[index] = VERBATIM_TEXT if column.kind == "text" else ColumnType(column.kind)
            if isinstance(column, DictionaryColumn):
                row_counts = column.count_rows(counted_rows).tolist()
                counts[index] = +Counter(
                    dict(zip(column.dictionary, row_counts, strict=True))
                )  # + drops zeros
        return schema, table, columns, counts

    def encode(self, X: Any, estimator_name: str = "Schema") -> Matrix:
        """Return a table as a matrix, which is X itself if it needs no change.

        Missing values and unseen categories become NaN. Messages about the columns name `estimator_name`.
        """
        X = self.select_features(X)
        table, header = open_table(X)
        if header != self.names or table.shape[1] != self.n_features:
            check_columns(table if header is None else X, self.n_features, self.names, estimator_name)
        if is_numeric_table(table) and not self.categories:
            return self.append_derived(self._encode_numeric_table(table), X)
        if sparse.issparse(table):
            raise ValueError(
                f"{self.describe_column(min(self.categories))} held categories in training, which a sparse "
                "matrix cannot hold. Pass a data frame or an array."
            )
        return self.append_derived(self._encode_columns(list(self._read_columns(table)), warn_unseen=True), X)

    def append_derived(self, matrix: Matrix, X: Any, values: Sequence[NDArray[Any]] | None = None) -> Matrix:
        """Return `encode` of X, given the `matrix` that it has while `derived` is None.

        Training rows pass their cross-fitted `values` of the derived features.
        """
        if self.derived is None or not (self.derived or self.high_cardinality_columns):
            return matrix
        dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
        if values is None:
            texts = self.read_text(X, [item.source for item in self.derived if isinstance(item, TextScore)])
            values = compute_derived_values(self.derived, SourceColumns(dense, texts))
        result = append_columns(dense, values)
        for index in self.high_cardinality_columns:
            np.minimum(result[:, index], SHARED_CODE, out=result[:, index])
        return result

    def read_text(self, X: Any, indices: Sequence[int]) -> dict[int, DictionaryColumn]:
        """Return the categorical columns at `indices` of X, which has exactly the schema's columns."""
        if not indices:
            return {}
        table = open_table(X)[0]
        read_column: Any = read_array if isinstance(table, np.ndarray) else read_series
        return {index: self._read_categories(index, read_column(table[:, index])) for index in indices}

    def select_features(self, X: Any) -> Any:
        """Return X without the other columns of the training file, such as an identifier or the target.

        As on the command line, features are selected by name, or by position if X has no column names.
        X is returned unchanged if it does not have them all, or if the model was not fitted to a file.
        """
        if not self.source_columns or self.names is None:
            return X
        if not nw.dependencies.is_into_dataframe(X):
            indices = self._find_positions(X.shape[1]) if type(X) is np.ndarray and X.ndim == 2 else None
            return X if indices is None else X[:, indices]
        frame = nw.from_native(X, eager_only=True)
        header = frame.columns
        if tuple(header) == self.names:
            return X
        index_by_name = {normalize_text(str(name)): index for index, name in enumerate(header)}
        indices = [index_by_name.get(normalize_text(name), -1) for name in self.names]
        if -1 in indices:
            has_names = all(isinstance(name, str) for name in header)
            indices = None if has_names else self._find_positions(len(header))
        if indices is None:
            return X
        selected = frame[:, indices]
        return selected.rename(dict(zip(selected.columns, self.names, strict=True))).to_native()

    def _find_positions(self, column_count: int) -> list[int] | None:
        """Return the features' indices among the training file's columns, with or without the target."""
        without_target = [name for name in self.source_columns if name != self.target_name]
        for columns in (self.source_columns, without_target):
            if len(columns) == column_count != self.n_features:
                index_by_name = {name: index for index, name in enumerate(columns)}
                return [index_by_name[name] for name in self.names or ()]
        return None

    def count_unseen(self, X: Any) -> NDArray[np.int64]:
        """Return the counts of unseen and of non-missing values in each categorical column, shape (n, 2)."""
        frame = nw.from_native(X, eager_only=True)
        counts = []
        for index in self.categories:
            text = self._read_categories(index, read_series(frame[:, index]))
            counts.append(self._count_unseen(text, self._find_codes(index, text)))
        return np.array(counts, np.int64).reshape(-1, 2)

    def describe_unseen(self, counts: NDArray[np.int64]) -> list[str]:
        """Return a message for each column that is nearly all unseen, given the result of `count_unseen`."""
        pairs = zip(self.categories, counts.tolist(), strict=True)
        return [message for index, pair in pairs if (message := self._describe_unseen(index, *pair))]

    def _describe_unseen(self, index: int, unseen_count: int, present_count: int) -> str | None:
        """Return the warning for column `index`, or None unless nearly all its values are unseen."""
        if index in self.free_text or unseen_count < max(
            _MIN_UNSEEN_ROWS, _MIN_UNSEEN_FRACTION * present_count
        ):
            return None
        if any(isinstance(feature, TextScore) and feature.source == index for feature in self.derived or ()):
            return None  # the words of an unseen text are still scored
        reading = "rare ones" if index in self.high_cardinality_columns else "missing"
        example = f', such as "{min(self.categories[index])}"' if self.categories[index] else ""
        return (
            f"{self.describe_column(index)} has {unseen_count:,} of {present_count:,} "
            "values that training did not "
            f"see, and they are read as {reading}. Check that it holds the categories of training{example}."
        )

    def _count_unseen(self, text: DictionaryColumn, codes: NDArray[np.float32]) -> tuple[int, int]:
        """Return a column's numbers of unseen and of non-missing rows, given its `_find_codes`."""
        row_counts = text.count_rows()
        is_unknown = np.isnan(codes)
        markers = MISSING.union(self.missing_markers)
        unseen = [i for i in np.flatnonzero(is_unknown) if text.dictionary[i].strip() not in markers]
        unseen_count = row_counts[unseen].sum()
        return int(unseen_count), int(unseen_count + row_counts[~is_unknown].sum())

    def get_unchecked_matrix(self, X: Any) -> NDArray[Any] | None:
        """Return `encode` of a numeric array or data frame without its check for infinities.

        Return None if X needs any other step of `encode`, such as parsing, selecting columns or a warning.
        """
        if self.categories or self.missing_markers or self.derived:
            return None
        if type(X) is np.ndarray:
            array = X if self.names is None else None
        elif nw.dependencies.is_pandas_dataframe(X) or nw.dependencies.is_polars_dataframe(X):
            header = X.columns if isinstance(X.columns, list) else X.columns.tolist()
            array = convert_numeric_frame(X) if tuple(header) == self.names else None
        else:
            return None
        if array is None or array.shape[1:] != (self.n_features,) or not array.size:
            return None
        return as_dense_matrix(array) if array.dtype.kind in "biuf" else None

    @cached_property
    def plain_row_shape(self) -> tuple[int, int] | None:
        """The shape of one row if `encode` would only check a float array for infinities, or else None."""
        is_plain = self.names is None and not (self.categories or self.missing_markers or self.derived)
        return (1, self.n_features) if is_plain else None

    def describe_column(self, index: int) -> str:
        """Return the name of column `index` for the start of a message, such as ``Column "age"``."""
        return f"Column {index}" if self.names is None else f'Column "{self.names[index]}"'

    def _read_columns(self, table: Any) -> Iterator[Column]:
        """Yield each column of an array or a narwhals frame. Errors name the column."""
        is_array = isinstance(table, np.ndarray)
        for index, column in enumerate(table.T if is_array else table.iter_columns()):
            try:
                yield read_array(column) if is_array else read_series(column)
            except TypeError as error:
                raise TypeError(f"{self.describe_column(index)} cannot be read. {error}") from error
            except OverflowError as error:
                raise ValueError(
                    f"{self.describe_column(index)} holds a number too large for float64."
                ) from error

    def _encode_numeric_table(self, table: Any) -> Matrix:
        """Return a numeric array or sparse matrix as a `Matrix`. Raise ValueError for an infinity."""
        matrix = as_dense_matrix(table) if isinstance(table, np.ndarray) else as_sparse_matrix(table)
        check_finite(matrix, self.describe_column)
        return self._mask_sentinels(matrix) if self.missing_markers else matrix

    def _mask_sentinels(self, matrix: Matrix) -> Matrix:
        """Return a copy of `matrix` with NaN for each numeric missing-value marker in a numeric column."""
        sentinels = np.array(parse_numeric_markers(self.missing_markers), matrix.dtype)
        if not len(sentinels):
            return matrix
        dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
        return np.where(np.isin(dense, sentinels) & self.is_numeric, np.nan, dense)

    def _encode_columns(self, columns: list[Column], warn_unseen: bool) -> Matrix:
        """Return `columns` as a column-major matrix, of float32 if that is exact and else of float64."""
        numbers = [
            self._encode_categories(index, column, warn_unseen)
            if index in self.categories
            else self._encode_numbers(index, column)
            for index, column in enumerate(columns)
        ]
        dtype = np.result_type(*{select_float_dtype(column) for column in numbers})
        return self._encode_numeric_table(np.array(numbers, dtype).T)

    def _encode_numbers(self, index: int, column: Column) -> NDArray[Any]:
        """Return a numeric or temporal feature's values, shape (n_rows,), parsing any text."""
        if not isinstance(column, DictionaryColumn):
            return column.seconds if isinstance(column, TemporalColumn) else column
        column_type = self.get_type(index) if column.kind in (None, "text") else NUMBER
        parsed = parse_text(column.dictionary, column_type, self.missing_markers)
        if None in parsed:
            row = np.array([number is None for number in parsed] + [False])[column.indices].argmax()
            value = column.dictionary[column.indices[row]]
            raise ValueError(
                f'{self.describe_column(index)} holds text ("{value}" in row {row}) '
                f"but held {self.get_type(index).kind}s in training. Empty the cell or correct it."
            )
        return column.map_values([number for number in parsed if number is not None], np.float64)

    def _encode_categories(self, index: int, column: Column, warn_unseen: bool) -> NDArray[Any]:
        """Return a categorical feature's codes, shape (n_rows,), with NaN if missing or unseen."""
        text = self._read_categories(index, column)
        codes = self._find_codes(index, text)
        may_warn = (
            warn_unseen
            and index not in self.free_text
            and len(text.indices) >= _MIN_UNSEEN_ROWS
            and np.isnan(codes).any()
        )
        if may_warn and (message := self._describe_unseen(index, *self._count_unseen(text, codes))):
            warn_caller(message, UnseenCategoriesWarning)
        if index in self.high_cardinality_columns:  # there an unseen category is a rare one, and not missing
            for entry in np.flatnonzero(np.isnan(codes)):
                if text.dictionary[entry].strip() not in ("", *self.missing_markers):
                    codes[entry] = UNSEEN_CODE
        return text.map_values(codes, np.float32)

    def _read_categories(self, index: int, column: Column) -> DictionaryColumn:
        """Return a categorical feature as text. Raise ValueError for numbers if training had only text."""
        if isinstance(column, DictionaryColumn):
            return self._mask_markers(index, column)
        text, codes = as_dictionary_column(column), self.categories[index]
        is_date = isinstance(column, TemporalColumn) and column.kind == "date"
        is_unknown = codes and text.dictionary and not is_date and codes.keys().isdisjoint(text.dictionary)
        if is_unknown and not self.get_matcher(index).by_number and not any(map(VALUE_PREFIX.match, codes)):
            row = (text.indices >= 0).argmax()
            raise ValueError(
                f"{self.describe_column(index)} holds numbers "
                f"({text.dictionary[text.indices[row]]} in row {row}) "
                f'but held text in training, such as "{max(codes)}". Pass the text itself, not a code.'
            )
        return text

    def _mask_markers(self, index: int, text: DictionaryColumn) -> DictionaryColumn:
        """Return `text` with index -1 for each value that the training file's reader takes as missing."""
        markers = set(self.get_text_markers(index))
        if not markers:
            return text
        is_marker = np.array([value.strip() in markers for value in text.dictionary] + [True])
        return text._replace(indices=np.where(is_marker[text.indices], -1, text.indices))

    def _find_codes(self, index: int, text: DictionaryColumn) -> NDArray[np.float32]:
        """Return the code of each entry of `text.dictionary`, or NaN if it is missing or unseen."""
        codes = self.categories[index]
        matches = [
            codes[name] if name in codes else self._match_code(index, name) for name in text.dictionary
        ]
        return np.array(matches, np.float32)

    def _match_code(self, index: int, name: str) -> float:
        """Return the code of a spelling that training did not have, or NaN if no category matches."""
        is_missing = name.strip() in self.missing_markers
        spelling = None if is_missing else self.get_matcher(index).find_spelling(name)
        return np.nan if spelling is None else self.categories[index][spelling]
