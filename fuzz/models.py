"""Fuzz `stagewise.load` with corrupted model files.

Each file must be rejected, or give a model whose methods succeed or raise a deliberate ValueError.
"""

import copy
import hashlib
import io
import json
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

import stagewise as sw
from fuzz.corruption import corrupt_bytes, corrupt_zip
from fuzz.runner import main
from stagewise.data.derived import CALENDAR_PARTS, KINDS, OPERATORS
from stagewise.model.serialization.container import HEADER, MAGIC, VERSION, read_container

_random = np.random.default_rng(0)
NUMERIC = _random.normal(size=(120, 3))
FRAME = pd.DataFrame(NUMERIC, columns=["a", "b", "c"]).assign(colour=_random.choice(list("rgby"), 120))
FRAME.loc[::7, "b"] = np.nan
TARGET = np.exp(NUMERIC[:, 0] / 2) + 2 * (FRAME["colour"] == "g").to_numpy() + _random.random(120)
BINARY, MULTICLASS = np.where(TARGET > 2, "yes", "no"), np.digitize(TARGET, [1.5, 2.5])
# A table for derived features: one high-cardinality column, a date, free text and two numbers.
_shops, _days = _random.integers(300, size=(2, 1500))
_words = _random.choice([f"word{letter}" for letter in "abcdefghijklmnopqrst"], (1500, 3))
RAW = pd.DataFrame(_random.normal(size=(1500, 2)), columns=["a", "b"]).assign(
    shop=[f"s{shop}" for shop in _shops],
    date=pd.to_datetime(_days, unit="D"),
    note=list(map(" ".join, _words)),
)
RAW_TARGET = np.sin(_shops) + (_days % 7 < 2) + (_words < "worde").sum(axis=1) + RAW["a"] * RAW["b"]
TABLES = {"numeric": NUMERIC, "frame": FRAME, "raw": RAW}

INTEGERS = [-(2**31), -2, -1, 0, 1, 2, 3, 4, 64, 254, 255, 256, 2**24 - 1, 2**24, 2**28, 2**31 - 1]
FLOATS = [0.0, -1.0, 0.5, 5e-324, 1e308, -1e308, np.inf, -np.inf, np.nan]
KEYWORDS = "samme real gentle mh r2 logit l2 gradient newton class probabilities number poisson exponential"
REPLACEMENTS = [
    *(None, True, False, 10**30, 0.5, 1e308, "", "\ud800", "own", "own log", "own x", [], [1], [[]], {}),
    *({"skops": 0}, {"float": "nan"}, {"tuple": []}, {"dict": []}, {"decimal": "sNaN"}, {"bytes": "00"}),
    {"learner": {"class": "Tree", "parameters": {}}},
    {"loss": {"name": "L", "link": "log", "has_hessian": True}},
    *INTEGERS,
    *KEYWORDS.split(),
    *(*KINDS, *CALENDAR_PARTS, *OPERATORS),
]
DTYPES = ["?", "u1", "i4", "i8", "u8", "f2", "f4", "f8", "U3", "S3", "M8[s]"]


def iterate_estimators() -> Iterator[tuple[Any, Any, Any]]:
    """Yield ``(model, X, y)`` for every public estimator, algorithm and type of weak learner."""
    for algorithm in ("SAMME", "SAMME.R", "gentle", "MH"):
        yield sw.AdaBoostClassifier(sw.Tree(2), algorithm=algorithm), FRAME, MULTICLASS
        yield sw.AdaBoostClassifier(algorithm=algorithm), NUMERIC, BINARY
    yield sw.AdaBoostClassifier(algorithm="MH"), FRAME, NUMERIC > 0
    yield sw.AdaBoostClassifier(sw.Linear(), algorithm="gentle", probability="posterior"), FRAME, MULTICLASS
    yield (
        sw.AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), class_weight={0: 2.0}),
        NUMERIC,
        MULTICLASS,
    )
    yield sw.AdaBoostClassifier(ExtraTreeClassifier(max_depth=2)), NUMERIC, MULTICLASS
    yield sw.AdaBoostClassifier(LogisticRegression(), algorithm="SAMME.R"), NUMERIC, BINARY
    yield sw.AdaBoostRegressor(), FRAME, TARGET
    yield sw.AdaBoostRegressor(Ridge()), NUMERIC, TARGET
    yield sw.LogitBoostClassifier([sw.Linear(), sw.Tree(2)]), FRAME, MULTICLASS
    yield sw.L2BoostRegressor(sw.Linear(), early_stopping=True), FRAME, TARGET
    yield sw.GradientBoostingClassifier(), FRAME, MULTICLASS
    yield sw.GradientBoostingClassifier(loss="exponential"), NUMERIC, BINARY
    yield sw.GradientBoostingRegressor(loss="poisson"), FRAME, TARGET
    yield sw.GradientBoostingRegressor(loss="huber", method="gradient"), NUMERIC, TARGET
    yield sw.AutoBoostClassifier(), FRAME, MULTICLASS
    yield sw.AutoBoostRegressor(), NUMERIC, TARGET
    yield sw.GradientBoostingRegressor(), RAW, RAW_TARGET
    yield sw.LogitBoostClassifier([sw.Linear(), sw.Tree(2)]), RAW, np.digitize(RAW_TARGET, [0.5, 1.5])
    yield sw.AutoBoostRegressor(cv=2), RAW, RAW_TARGET


def save_seed_models(directory: Path) -> None:
    """Save the models to `directory`, and call their methods once so that no case has to compile kernels."""
    warnings.simplefilter("ignore")
    for index, (model, X, y) in enumerate(iterate_estimators()):
        if "n_estimators" in model.get_params():
            model.set_params(n_estimators=4)
        model.set_params(random_state=0).fit(X, y)
        model = model.truncated(min(len(model), 6))
        table_name = next(name for name, table in TABLES.items() if table is X)
        model.save(directory / f"{index:02}.{table_name}.stagewise")
        call_methods(model, X, directory / "resaved")


def iterate_json_keys(node: Any) -> Iterator[tuple[Any, Any]]:
    """Yield ``(container, key)`` for every value in a JSON document."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from iterate_json_keys(child)


def corrupt_json(document: Any, random: Random, donor: Any) -> None:
    """Delete one value of `document`, or replace it with a constant or the same key's value in `donor`."""
    locations = list(iterate_json_keys(document))
    dict_locations = [(node, key) for node, key in locations if isinstance(node, dict)]
    node, key = random.choice(random.choice([locations, dict_locations]))
    donor_values = [container[key] for container, name in iterate_json_keys(donor) if name == key]
    match random.randrange(6):
        case 0:
            del node[key]
        case 1 | 2 if donor_values:
            node[key] = copy.deepcopy(random.choice(donor_values))
        case _:
            node[key] = copy.deepcopy(random.choice(REPLACEMENTS))


def corrupt_array(array: Any, random: Random) -> Any:
    """Return a copy of `array` with a different shape, dtype or values."""
    flat = array.flatten()
    match random.randrange(10):
        case 0:
            shapes = [flat[1:], flat[:0], flat[::-1], np.tile(flat, 2), flat[:, None], flat[None]]
            return random.choice([*shapes, np.zeros((), flat.dtype), np.zeros((len(flat), 0), flat.dtype)])
        case 1:
            source = array if array.dtype.kind in "biuf" else np.ones(array.shape)
            return source.astype(np.int64).astype(random.choice(DTYPES))
        case _ if not flat.size:
            return np.zeros(1, flat.dtype)
        case 2:
            flat.view(np.uint8)[random.randrange(flat.nbytes)] = random.randrange(256)
        case mutation:
            values = flat if mutation == 3 else FLOATS if flat.dtype.kind == "f" else INTEGERS
            index = slice(None) if random.random() < 0.2 else random.randrange(flat.size)
            flat[index] = np.array(values[random.randrange(len(values))]).astype(flat.dtype)
    return flat.reshape(array.shape)


def corrupt_skops_archive(archive: Any, random: Random) -> Any:
    """Return the skops `archive` with its JSON schema or one of its arrays corrupted."""

    def corrupt_entry(name: str, content: bytes) -> bytes:
        if random.random() < 0.1:
            return corrupt_bytes(content, random)
        if name.endswith(".json"):
            corrupt_json(document := json.loads(content), random, json.loads(content))
            return json.dumps(document).encode()
        array, buffer = np.load(io.BytesIO(content)), io.BytesIO()
        if array.dtype.names:
            field = random.choice(array.dtype.names)
            value = np.array(random.choice(INTEGERS)).astype(array[field].dtype)
            array[field][random.randrange(len(array))] = value
        np.save(buffer, array if array.dtype.names else corrupt_array(array, random))
        return buffer.getvalue()

    return np.frombuffer(corrupt_zip(archive.tobytes(), random, corrupt_entry), np.uint8)


def corrupt_file(source: Path, other: Path, random: Random) -> tuple[bytes, bool]:
    """Return corrupted contents of `source`, and whether the corruption is in its skops archive."""
    if random.random() < 0.03:
        return corrupt_bytes(source.read_bytes(), random), False
    (document, arrays), (donor_document, donor_arrays) = read_container(source), read_container(other)
    is_in_skops = "skops" in arrays and random.random() < 0.5
    if is_in_skops:
        arrays["skops"] = corrupt_skops_archive(arrays["skops"], random)
    mutations = [] if is_in_skops else random.choices(range(10), k=random.choice([1, 1, 1, 2, 3]))
    for mutation in mutations:
        name = random.choice([name for name in arrays if name != "skops"])
        if mutation < 4:
            arrays[name] = corrupt_array(arrays[name], random)
        elif mutation < 7:
            corrupt_json(document, random, donor_document)
        elif mutation == 7:  # a valid ensemble of a different model
            arrays |= {
                name: array for name, array in donor_arrays.items() if not name.startswith(("array", "skops"))
            }
    document["arrays"] = [
        {"name": name, "dtype": a.dtype.str, "shape": list(a.shape)} for name, a in arrays.items()
    ]
    if 8 in mutations:
        corrupt_json(document["arrays"], random, {})
    text, data = json.dumps(document).encode(), b"".join(array.tobytes() for array in arrays.values())
    if 9 in mutations:
        text = corrupt_bytes(text, random, [b"NaN", b"1e999", b"9" * 5000, b"[" * 400, b"null", b"7"])
    stream = zlib.compress(text + data, 1)
    header = HEADER.pack(MAGIC, VERSION, len(stream), len(text), len(data))
    return header + hashlib.sha256(header + stream).digest() + stream, is_in_skops


def is_deliberate_error(error: ValueError) -> bool:
    """Return whether `error` comes from a ``raise`` in stagewise or from the validation of feature names."""
    frames = traceback.extract_tb(error.__traceback__)
    is_in_package = Path(frames[-1].filename).is_relative_to(Path(sw.__file__).parent)
    is_explicit_raise = is_in_package and str(frames[-1].line).startswith("raise ")
    return is_explicit_raise or any(frame.name == "check_columns" for frame in frames)


def call_methods(model: Any, X: Any, path: Path) -> str:
    """Call the public methods of `model` on X, saving it to `path`, and return the outcome."""
    calls: list[Callable[[], Any]] = [
        lambda: model.predict(X),
        lambda: model.predict(X[:1]),
        lambda: list(model.staged_predict(X)),
        lambda: sw.shap_values(model, X[:5]),
        lambda: (model.save(path), sw.load(path)),
    ]
    if hasattr(model, "predict_proba"):
        calls += [lambda: model.predict_proba(X), lambda: list(model.staged_predict_proba(X))]
    outcome = "loaded, and every method worked"
    for call in calls:
        try:
            call()
        except ValueError as error:
            if not is_deliberate_error(error):
                raise
            outcome = "loaded, and a method raised a deliberate error"
    return outcome


def run_case(random: Random, directory: Path) -> str:
    """Corrupt one seed file, load it and call its methods. Return the outcome."""
    source, other = random.choices(sorted(directory.parent.glob("*.stagewise")), k=2)
    data, is_in_skops = corrupt_file(source, other, random)
    (path := directory / source.name).write_bytes(data)
    try:
        model = sw.load(path)
    except sw.ModelFileError:
        return "rejected"
    try:
        return call_methods(model, TABLES[source.name.split(".")[1]], directory / "resaved")
    except Exception as error:
        # `load` does not validate another library's internal state, so these are counted separately.
        if is_in_skops and any(
            frame.name == "predict_leaves" for frame in traceback.extract_tb(error.__traceback__)
        ):
            return "loaded, and a corrupted scikit-learn estimator raised its own error"
        raise


if __name__ == "__main__":
    main(run_case, save_seed_models)
