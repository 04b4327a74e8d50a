"""Parameters and fitted attributes as JSON. A value of a type that JSON lacks becomes ``{tag: content}``."""

import datetime as dt
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from importlib import import_module
from types import NoneType
from typing import Any, NoReturn

import numpy as np

from stagewise.model.intervals import IntervalModel
from stagewise.model.probabilities import Calibration
from stagewise.model.serialization.container import Arrays, require_valid
from stagewise.model.serialization.ensemble import deserialize_interval_model, serialize_interval_model

# A file can name no classes other than those in these three mappings.
_LEARNER_MODULES = {
    "Tree": "stagewise",
    "Linear": "stagewise",
    "DecisionTreeClassifier": "sklearn.tree",
    "DecisionTreeRegressor": "sklearn.tree",
    "ExtraTreeClassifier": "sklearn.tree",
    "ExtraTreeRegressor": "sklearn.tree",
}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
# For each tag: the type, its formatter and its parser.
_TEXT_TYPES: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
    "datetime": (dt.datetime, dt.datetime.isoformat, dt.datetime.fromisoformat),
    "date": (dt.date, dt.date.isoformat, dt.date.fromisoformat),
    "time": (dt.time, dt.time.isoformat, dt.time.fromisoformat),
}
_LOSS_METHODS = "loss", "gradient"


class SavedLoss:
    """A placeholder for a custom loss, whose code is not saved. Prediction needs only its `link`."""

    def __init__(self, name: str, link: str, has_hessian: bool) -> None:
        self.name, self.link = name, link
        if has_hessian:
            self.hessian = self.loss

    def loss(self, y: Any, scores: Any) -> NoReturn:
        """Raise ValueError: fitting needs the original loss object."""
        raise ValueError(
            f"This model was loaded from a file, which does not store the code of its loss, {self.name}. "
            f"Call set_params(loss={self.name}(...)) before fitting it again."
        )

    gradient = loss

    def __repr__(self) -> str:
        return f"SavedLoss({self.name!r}, link={self.link!r})"


class ValueCodec:
    """Converts values to and from JSON, which refers to `arrays` by name and to skops `objects` by index."""

    def __init__(self, arrays: Arrays, objects: list[Any]) -> None:
        self.arrays, self.objects = arrays, objects

    def encode(self, value: Any) -> Any:
        """Return `value` as JSON data, and append to `arrays` and `objects` what that refers to."""
        if type(value) in (NoneType, bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if isinstance(value, list | range):
            return [self.encode(item) for item in value]
        tag, content = self._encode_tagged(value)
        return {tag: content}

    def encode_fields(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` with the same keys and each value encoded."""
        return {name: self.encode(value) for name, value in values.items()}

    def _encode_tagged(self, value: Any) -> tuple[str, Any]:
        """Return the tag and the JSON content of a `value` whose type JSON lacks."""
        value_type = type(value)
        if isinstance(value, np.generic):
            return "scalar", self._store_array(np.asarray(value))
        if isinstance(value, tuple):
            return "tuple", self.encode(list(value))
        if isinstance(value, Mapping):
            return "dict", [[self.encode(key), self.encode(item)] for key, item in value.items()]
        if hasattr(value_type, "__array__"):
            array = np.asarray(value)
            if array.dtype.kind not in "OT":
                return "array", self._store_array(array)
            tag = "objects" if array.dtype.kind == "O" else "strings"
            return tag, {"shape": array.shape, "items": self.encode(array.ravel().tolist())}
        for tag, (text_type, format_value, _) in _TEXT_TYPES.items():
            if value_type is text_type:
                return tag, format_value(value)
        if isinstance(value, np.random.RandomState):
            return "random_state", self.encode(value.get_state(legacy=False))
        if isinstance(value, IntervalModel):
            return "intervals", self.encode_fields(serialize_interval_model(value))
        if isinstance(value, Calibration):
            rounds, factors = np.asarray(value.rounds, np.int64), np.asarray(value.factors, np.float64)
            return "calibration", self.encode_fields(vars(value) | {"rounds": rounds, "factors": factors})
        name = value_type.__name__
        is_learner = name in _LEARNER_MODULES and value_type is _get_learner_class(name)
        if is_learner and not hasattr(value, "tree_"):
            return "learner", {"class": name, "parameters": self.encode_fields(_get_parameters(value))}
        if hasattr(value, "fit"):
            from stagewise.model.serialization.sklearn_tree import serialize_sklearn_tree  # a slow import

            if (tree := serialize_sklearn_tree(value)) is not None:
                return "sklearn_tree", self.encode_fields(tree)
        elif not isinstance(value, type) and all(callable(getattr(value, m, None)) for m in _LOSS_METHODS):
            name = value.name if isinstance(value, SavedLoss) else name
            link = str(getattr(value, "link", "identity"))
            return "loss", {"name": name, "link": link, "has_hessian": hasattr(value, "hessian")}
        self.objects.append(value)
        return "skops", len(self.objects) - 1

    def _store_array(self, array: Any) -> str:
        name = f"array.{len(self.arrays)}"
        self.arrays[name] = array
        return name

    def decode(self, saved: Any) -> Any:
        """Invert `encode`. Each array that `saved` refers to is removed from `arrays`."""
        if isinstance(saved, list):
            return [self.decode(item) for item in saved]
        if not isinstance(saved, dict):
            return saved
        ((tag, content),) = saved.items()
        match tag:
            case "array" | "scalar":
                array = self.arrays.pop(content)  # one use each bounds the copies by the file's size
                array = array.astype(array.dtype.newbyteorder("="))
                return array if tag == "array" else array[()]
            case "intervals":
                return deserialize_interval_model(self.decode_fields(content))
            case "tuple":
                return tuple(self.decode(content))
            case "dict":
                return dict(self.decode(content))
            case "objects" | "strings":
                items = np.fromiter(self.decode(content["items"]), object).reshape(content["shape"])
                return items if tag == "objects" else items.astype("T")
            case "random_state":
                return _build_random_state(self.decode(content))
            case "calibration":
                return _build_calibration(**self.decode_fields(content))
            case "learner":
                return _get_learner_class(content["class"])(**self.decode_fields(content["parameters"]))
            case "sklearn_tree":
                from stagewise.model.serialization.sklearn_tree import deserialize_sklearn_tree

                return deserialize_sklearn_tree(self.decode_fields(content))
            case "loss":
                return SavedLoss(str(content["name"]), str(content["link"]), bool(content["has_hessian"]))
            case "skops":
                return self.objects[content]
        require_valid(tag in _TEXT_TYPES and isinstance(content, str), f"a value has the unknown tag {tag!r}")
        return _TEXT_TYPES[tag][2](content)

    def decode_fields(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Invert `encode_fields`."""
        return {name: self.decode(value) for name, value in saved.items()}


def _get_learner_class(name: str) -> Any:
    return getattr(import_module(_LEARNER_MODULES[name]), name)


def _get_parameters(learner: Any) -> dict[str, Any]:
    """Return the parameters of `learner`, omitting scikit-learn defaults, which other releases may lack."""
    parameters = learner.get_params(deep=False)
    if not type(learner).__module__.startswith("sklearn."):
        return parameters
    defaults = type(learner)().get_params(deep=False)
    return {name: value for name, value in parameters.items() if repr(value) != repr(defaults[name])}


def _build_random_state(state: dict[str, Any]) -> np.random.RandomState:
    # NumPy uses these two indices without bounds checks.
    require_valid(
        0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4,
        "pos or buffer_pos of a random state is out of range",
    )
    random = np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]](0))
    random.set_state(state)
    return random


def _build_calibration(rounds: Any, factors: Any, shrinkage: Any = None, prior: Any = None) -> Calibration:
    require_valid(
        (rounds.dtype, factors.dtype) == (np.int64, np.float64)
        and rounds.shape == factors.shape == (max(rounds.size, 1),),
        "the calibration must have int64 rounds and float64 factors of the same length",
    )
    require_valid(np.diff(rounds, prepend=0) >= 0, "the calibration rounds are not sorted")
    is_positive = (rounds > 0) & (factors > 0) & np.isfinite(factors)
    require_valid(is_positive, "the calibration rounds and factors must be positive and finite")
    if shrinkage is not None or prior is not None:
        require_valid(
            shrinkage.dtype == prior.dtype == np.float64 and shrinkage.shape == rounds.shape,
            "the calibration shrinkage and prior must be float64, with one shrinkage for each of its rounds",
        )
        require_valid((shrinkage >= 0) & (shrinkage < 1), "the calibration shrinkage is outside [0, 1)")
        require_valid(np.isfinite(prior), "the calibration prior is not finite")
    return Calibration(rounds, factors, shrinkage, prior)
