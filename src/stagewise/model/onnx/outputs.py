"""The graph's outputs, computed from raw scores as in `model.output_transform` and `model.probabilities`."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.model.onnx.graph import Graph
from stagewise.model.output_transform import MAX_EXPONENT, OutputTransform


def add_regressor_output(graph: Graph, scores: str, transform: OutputTransform) -> None:
    """Declare the output ``prediction``, shape (n_rows,)."""
    graph.add_output(
        "prediction", graph.select_columns(_add_transform(graph, scores, transform), 0), np.float64
    )


def add_classifier_outputs(
    graph: Graph, scores: str, classes: NDArray[Any], is_multilabel: bool, transforms: list[OutputTransform]
) -> dict[str, str]:
    """Declare the outputs ``label``, ``probabilities`` and ``scores``. Return the metadata of `classes`.

    `transforms` give the logits and the decision values. Labels come from the raw `scores`, so that ties are
    broken as in ``predict``.
    """
    labels, class_count = _convert_labels(classes), len(classes)
    logits, decision = (_add_transform(graph, scores, transform) for transform in transforms)
    if is_multilabel:
        graph.add_output("label", _add_is_positive(graph, scores), np.int64, class_count)
        graph.add_output("probabilities", _add_sigmoid(graph, logits), np.float64, class_count)
        graph.add_output("scores", decision, np.float64, class_count)
    elif class_count == 2:
        class_indices = graph.select_columns(_add_is_positive(graph, scores), 0)
        log_odds = graph.add("Mul", logits, [-1.0, 1.0])
        graph.add_output("label", graph.add("Gather", labels, class_indices), labels.dtype)
        graph.add_output("probabilities", _add_sigmoid(graph, log_odds), np.float64, 2)
        graph.add_output("scores", graph.select_columns(decision, 0), np.float64)
    else:
        class_indices = graph.add("ArgMax", scores, axis=1, keepdims=0)
        graph.add_output("label", graph.add("Gather", labels, class_indices), labels.dtype)
        graph.add_output("probabilities", graph.add("Softmax", logits, axis=1), np.float64, class_count)
        graph.add_output("scores", decision, np.float64, class_count)
    return {"classes": json.dumps(labels.tolist(), ensure_ascii=False)}


def _convert_labels(labels: NDArray[Any]) -> NDArray[Any]:
    """Return `labels` in a dtype that ONNX supports: numbers and booleans unchanged, others as strings."""
    typed = np.array(labels.tolist()) if labels.dtype == object else labels
    return typed if typed.dtype.kind in "biuf" else labels.astype(str).astype(object)


def _add_transform(graph: Graph, scores: str, transform: OutputTransform) -> str:
    values = scores if transform.scale == 1 else graph.add("Mul", scores, float(transform.scale))
    if np.any(transform.offset):
        values = graph.add("Add", values, np.asarray(transform.offset, np.float64))
    if transform.link == "exp":
        return _add_exp(graph, values)
    if transform.link == "log_sigmoid":
        # min(x, 0) - log(1 + exp(-|x|)), which cannot overflow
        tail = graph.add("Exp", graph.add("Neg", graph.add("Abs", values)))
        return graph.add("Sub", graph.add("Min", values, 0.0), graph.add("Log", graph.add("Add", tail, 1.0)))
    return values


def _add_is_positive(graph: Graph, scores: str) -> str:
    return graph.cast(graph.add("Greater", scores, 0.0), np.int64)


def _add_exp(graph: Graph, values: str) -> str:
    return graph.add("Exp", graph.add("Clip", values, -MAX_EXPONENT, MAX_EXPONENT))


def _add_sigmoid(graph: Graph, values: str) -> str:
    """Return ``1 / (1 + exp(-values))``. A runtime's Sigmoid may be approximate, and round to 0."""
    return graph.add("Div", 1.0, graph.add("Add", _add_exp(graph, graph.add("Neg", values)), 1.0))
