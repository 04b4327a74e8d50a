"""`save` and `load`, which convert between a fitted estimator and a model file."""

import os
import zlib
from collections.abc import Iterable
from typing import Any

from sklearn.base import clone

import stagewise
from stagewise.model.serialization.additive import deserialize_term_tables, serialize_term_tables
from stagewise.model.serialization.checks import build_sklearn_estimator, check_ensemble_arrays, check_model
from stagewise.model.serialization.container import (
    Arrays,
    ModelFileError,
    PathOrFile,
    is_path,
    read_container,
    require_valid,
    validate_path_or_file,
    write_container,
)
from stagewise.model.serialization.ensemble import (
    deserialize_ensemble,
    list_sklearn_estimators,
    serialize_ensemble,
)
from stagewise.model.serialization.schema import deserialize_schema, serialize_schema
from stagewise.model.serialization.skops_archive import deserialize_objects, serialize_objects
from stagewise.model.serialization.spec import ALGORITHMS, ATTRIBUTE_NAMES, FITTED_FIELDS, OPTIONAL_FIELDS
from stagewise.model.serialization.tables import TableCodec
from stagewise.model.serialization.values import ValueCodec
from stagewise.validation import validate_parameters

_FITTED_NAMES, _SKLEARN_NAMES = ATTRIBUTE_NAMES["fitted"], ATTRIBUTE_NAMES["foreign_members"]
# What Python and NumPy raise when a document has a missing key or a value of the wrong type.
_PARSE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    zlib.error,
)


def save(model: Any, path: PathOrFile) -> None:
    """Write the fitted estimator `model` to a file object, or to a path, which an error leaves unchanged."""
    validate_path_or_file(path, "write")
    model.get_ensemble()  # raises NotFittedError
    try:
        document, arrays, objects = _serialize_model(model)
        # A file that would fail to load must never replace a valid one.
        _deserialize_model(document, dict(arrays), objects)
        if objects:
            arrays["skops"] = serialize_objects(objects)
        write_container(path, document, arrays)
    except ModelFileError as error:
        raise ModelFileError(f"This {type(model).__name__} cannot be saved. {error}") from error.__cause__


def load(path: PathOrFile, *, trusted: Iterable[Any] = ()) -> Any:
    """Return the estimator that ``save`` wrote to a file. Nothing in the file is executed as code.

    Parameters
    ----------
    path : str, path or binary file object
        The model file. A file object is read from its position to the end of the model, and stays open.
    trusted : list of classes, functions or their qualified names
        Types and functions that weak learners may contain, in addition to scikit-learn's classes and NumPy's
        and SciPy's data types. Their code is executed.

    Raises
    ------
    ModelFileError
        A ``ValueError``, if the file is truncated, modified, too large, inconsistent or from a newer release.

    Examples
    --------
    >>> import pathlib, tempfile, stagewise
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "model.stagewise")
    ...     stagewise.AdaBoostClassifier().fit([[1], [2]], ["no", "yes"]).save(path)
    ...     stagewise.load(path).predict([[3]]).tolist()
    ['yes']
    """
    if isinstance(trusted, str) or not isinstance(trusted, Iterable):
        raise TypeError(f"trusted must be a list of classes, functions or their names. Got {trusted!r}.")
    validate_path_or_file(path, "read")
    name = os.fspath(path) if is_path(path) else getattr(path, "name", None)
    prefix = f'Cannot load "{name}".' if isinstance(name, str) else f"Cannot load the {type(path).__name__}."
    try:
        document, arrays = read_container(path)
        objects = deserialize_objects(arrays.pop("skops"), trusted) if "skops" in arrays else []
        return _deserialize_model(document, arrays, objects)
    except ModelFileError as error:
        raise ModelFileError(f"{prefix} {error}") from error.__cause__
    except _PARSE_ERRORS as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ModelFileError(f"{prefix} The model is invalid: {reason}.") from error


def _serialize_model(model: Any) -> tuple[dict[str, Any], Arrays, list[Any]]:
    """Return the JSON document and the arrays of `model`, and the objects that need skops."""
    name, ensemble, attributes = type(model).__name__, model.ensemble_, vars(model)
    if name not in FITTED_FIELDS or type(model) is not getattr(stagewise, name):
        raise ModelFileError("A model file stores no code, so it cannot store a subclass. Use pickle.")
    fitted = {
        key: attributes[_FITTED_NAMES[key]] for key in FITTED_FIELDS[name] if _FITTED_NAMES[key] in attributes
    }
    if "rule" in fitted:
        fitted["rule"] = {algorithm.name: key for key, algorithm in ALGORITHMS.items()}[fitted["rule"]]
    if "terms" in fitted:
        fitted["terms"] = serialize_term_tables(fitted["terms"])
    codec, parameters = ValueCodec(serialize_ensemble(ensemble), []), model.get_params(deep=False)
    if "estimator" in parameters:  # `fit` ignores any fitted state of this parameter, so it is not stored
        parameters["estimator"] = clone(parameters["estimator"], safe=False)
    document = {
        "written_by": stagewise.__version__,
        "class": name,
        "parameters": codec.encode_fields(parameters),
        "fitted": codec.encode_fields(fitted),
        "schema": serialize_schema(model.schema_, TableCodec(codec.encode, codec.decode)),
        "median": bool(ensemble.median),
        "foreign_members": [
            {key: codec.encode(getattr(estimator, attribute)) for key, attribute in _SKLEARN_NAMES.items()}
            for estimator in list_sklearn_estimators(ensemble)
        ],
    }
    return document, codec.arrays, codec.objects


def _deserialize_model(document: dict[str, Any], arrays: Arrays, objects: list[Any]) -> Any:
    """Validate the results of `_serialize_model`, and return the estimator. This consumes `arrays`."""
    name, codec = document["class"], ValueCodec(arrays, objects)
    advice = (
        f"The file is from stagewise {document['written_by']}. Upgrade if that is newer than this release."
    )
    if name not in FITTED_FIELDS:
        raise ModelFileError(f"The estimator class {name!r} is unknown. {advice}")
    model, types = getattr(stagewise, name)(), FITTED_FIELDS[name]
    parameters, fitted = codec.decode_fields(document["parameters"]), codec.decode_fields(document["fitted"])
    if unknown := (parameters.keys() - model.get_params(deep=False).keys()) | (fitted.keys() - types.keys()):
        raise ModelFileError(f"The parameter or fitted attribute {min(unknown)!r} is unknown. {advice}")
    vars(model).update(parameters)
    validate_parameters(model, model.parameter_constraints)
    if "stopped_early" in types:  # format version 1 records it only in the stop reason
        fitted.setdefault("stopped_early", str(fitted.get("stop_reason")).startswith("early stopping"))
    for key, expected_type in types.items():
        is_valid = isinstance(fitted[key], expected_type) if key in fitted else key in OPTIONAL_FIELDS
        require_valid(is_valid, f"fitted.{key} is missing or has the wrong type")
    algorithm = ALGORITHMS[fitted["rule"]] if "rule" in fitted else None
    if algorithm is not None:
        fitted["rule"] = algorithm.name
    if "terms" in fitted:
        fitted["terms"] = deserialize_term_tables(fitted["terms"])
    schema = deserialize_schema(
        document["schema"], fitted.get("table"), TableCodec(codec.encode, codec.decode)
    )
    median = bool(document["median"])
    sklearn_estimators = [
        build_sklearn_estimator(**{_SKLEARN_NAMES[key]: codec.decode(value) for key, value in entry.items()})
        for entry in document["foreign_members"]
    ]
    check_ensemble_arrays(arrays, sklearn_estimators, median, schema)
    model.schema_, model.ensemble_ = schema, deserialize_ensemble(arrays, sklearn_estimators, median)
    vars(model).update({_FITTED_NAMES[key]: value for key, value in fitted.items()})
    check_model(model, algorithm)
    return model
