"""A builder that constructs an ONNX graph one operator at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import AttributeProto, helper, numpy_helper

_ML = "ai.onnx.ml"
_ML_OPERATORS = {"LabelEncoder", "TreeEnsemble"}
# The first versions whose trees sum in float64. Newer ones would only exclude older runtimes.
_OPSETS = {"": 21, _ML: 5}
_IR_VERSION = 10


class Graph:
    """A graph under construction. Methods take and return the names of its values, which are strings."""

    def __init__(self, name: str, prefix: str = "") -> None:
        self._graph, self._prefix = onnx.GraphProto(name=name), prefix

    def add_input(self, name: str, dtype: DTypeLike, width: int) -> str:
        """Declare an input of shape (n_rows, width)."""
        self._graph.input.append(_declare_value(name, dtype, "N", width))
        return name

    def add_output(self, name: str, value: str, dtype: DTypeLike, *width: int) -> None:
        """Declare `value` the next output, of shape (n_rows, *width)."""
        self._graph.node.add(op_type="Identity", name=name, input=[value], output=[name])
        self._graph.output.append(_declare_value(name, dtype, "N", *width))

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operator and return its output. An input that is not a name becomes a constant."""
        return self.add_multi_output(operator, 1, *inputs, **attributes)[0]

    def add_multi_output(self, operator: str, n_outputs: int, *inputs: Any, **attributes: Any) -> list[str]:
        """Add an operator and return its `n_outputs` outputs. An array attribute is a list of integers."""
        name = f"{self._prefix}{operator}_{len(self._graph.node)}"
        node = self._graph.node.add(
            op_type=operator,
            name=name,
            domain=_ML if operator in _ML_OPERATORS else "",
            input=[value if isinstance(value, str) else self._add_constant(value) for value in inputs],
            output=[f"{name}_{i}" for i in range(n_outputs)],
        )
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                # make_attribute would test the type of each of a large ensemble's millions of integers.
                node.attribute.add(name=key, type=AttributeProto.INTS).ints.extend(value.tolist())
            else:
                node.attribute.append(helper.make_attribute(key, value))
        return list(node.output)

    def cast(self, value: str, dtype: DTypeLike) -> str:
        """Return `value` converted to `dtype`."""
        return self.add("Cast", value, to=_get_element_type(dtype))

    def concatenate_columns(self, values: list[str]) -> str:
        """Return the matrices `values` concatenated along axis 1."""
        return values[0] if len(values) == 1 else self.add("Concat", *values, axis=1)

    def select_columns(self, matrix: str, indices: Any) -> str:
        """Return ``matrix[:, indices]``, which is a vector if `indices` is a scalar."""
        return self.add("Gather", matrix, np.asarray(indices, np.int64), axis=1)

    def add_loop(self, count: str, build: Callable[[Graph, str], str], width: int) -> str:
        """Return ``build(body, i)`` for each ``i`` in ``range(count)``, stacked along a new first axis.

        `build` returns a float64 matrix of `width` columns, and may use this graph's values.
        """
        prefix = f"{self._prefix}loop_{len(self._graph.node)}_"
        body, iteration, condition = (
            Graph(prefix + "body", prefix),
            prefix + "iteration",
            prefix + "condition",
        )
        body._graph.input.extend([_declare_value(iteration, np.int64), _declare_value(condition, np.bool_)])
        body._graph.output.append(_declare_value(body.add("Identity", condition), np.bool_))
        body._graph.output.append(_declare_value(build(body, iteration), np.float64, None, width))
        return self.add("Loop", count, True, body=body._graph)

    def add_conditional(self, condition: str, build: Callable[[Graph], str], default: str) -> str:
        """Return the int64 vector ``build(body)`` if `condition` is true, and otherwise `default`."""
        builders = {"then_branch": build, "else_branch": lambda body: body.add("Identity", default)}
        branches = {}
        for name, build_branch in builders.items():
            prefix = f"{self._prefix}if_{len(self._graph.node)}_{name}_"
            body = Graph(prefix + "body", prefix)
            body._graph.output.append(_declare_value(build_branch(body), np.int64, None))
            branches[name] = body._graph
        return self.add("If", condition, **branches)

    def build_model(self, metadata: Mapping[str, str]) -> onnx.ModelProto:
        """Return the graph as an ONNX model, with `metadata` as its properties."""
        opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
        model = helper.make_model(
            self._graph, ir_version=_IR_VERSION, opset_imports=opsets, producer_name="stagewise"
        )
        helper.set_model_props(model, dict(metadata))
        return model

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        name = f"{self._prefix}constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name


def to_tensor(values: NDArray[Any]) -> onnx.TensorProto:
    """Return `values` as a tensor attribute. `Graph.add` would store an array as a list of integers."""
    return numpy_helper.from_array(values)


def _get_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declare_value(name: str, dtype: DTypeLike, *shape: int | str | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _get_element_type(dtype), shape)
