"""ONNX graphs from NumPy code, so that a policy's forward pass is exported by running it.

A `TracedArray` stands in for an array. Each operation on it adds a node, and is also carried out on an
example, which gives the result's shape and type. The first axis is the batch, and stays free.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from qrover import __version__
from qrover.core.arrays import Array

OPSET = 19  # the first that compares text
END = np.iinfo(np.int64).max
_OPERATORS: dict[np.ufunc, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.power: "Pow",
    np.remainder: "Mod",
    np.matmul: "MatMul",
    np.maximum: "Max",
    np.minimum: "Min",
    np.exp: "Exp",
    np.tanh: "Tanh",
    np.absolute: "Abs",
    np.equal: "Equal",
    np.greater_equal: "GreaterOrEqual",
    np.greater: "Greater",
    np.floor_divide: "Div",  # the same for whole numbers of 0 or more
    np.bitwise_and: "And",
}


class OnnxGraph:
    """The nodes, inputs and constants of a model that is being traced."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._numbers = itertools.count()
        self._checks: list[TracedArray] = []

    def input(
        self, name: str, shape: Sequence[int], dtype: DTypeLike, default: Array | None = None
    ) -> "TracedArray":
        """A batch of arrays of this shape. One with a `default` may be left out."""
        tensor = TracedArray(self, name, np.zeros((1, *shape), dtype))
        self._inputs.append(_value_info(name, tensor, "batch" if default is None else f"{name}_rows"))
        if default is not None:
            self._constants.append(numpy_helper.from_array(default, name))
        return tensor

    def tensor(self, value: object, dtype: DTypeLike | None = None) -> "TracedArray":
        if isinstance(value, TracedArray):
            return value if dtype is None else value.astype(dtype)
        tensor = TracedArray(self, f"constant{next(self._numbers)}", np.asarray(value, dtype))
        self._constants.append(numpy_helper.from_array(tensor.example, tensor.name))
        return tensor

    def node(
        self, operator: str, inputs: Sequence[object], example: ArrayLike, **attributes: Any
    ) -> "TracedArray":
        names = [self.tensor(each).name for each in inputs]
        result = TracedArray(self, f"{operator.lower()}{next(self._numbers)}", np.asarray(example))
        self._nodes.append(helper.make_node(operator, names, [result.name], **attributes))
        return result

    def require(self, condition: "TracedArray", failure: str) -> None:
        """Make the model fail unless the condition holds throughout the batch.

        ONNX has no assertion, but an index out of range is an error, whose message gives the node's name.
        """
        failures = (1 - condition.astype(np.int64)).sum(-1)
        self._checks.append(self.node("Gather", [_integers(0), failures], _integers(0), name=failure))

    def model(self, outputs: Mapping[str, "TracedArray"], description: str) -> onnx.ModelProto:
        """The finished model. Each output depends on the checks, or a runtime could leave them out."""
        if self._checks:
            zero = self.node("ReduceSum", [sum(self._checks[1:], self._checks[0])], _integers(0))
            outputs = {name: x.reshape_after(zero) for name, x in outputs.items()}
        nodes = self._nodes + [helper.make_node("Identity", [x.name], [name]) for name, x in outputs.items()]
        output_infos = [_value_info(name, tensor, "batch") for name, tensor in outputs.items()]
        return helper.make_model_gen_version(
            helper.make_graph(nodes, "policy", self._inputs, output_infos, self._constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="qrover",
            producer_version=__version__,
            doc_string=description,
        )


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, graph: OnnxGraph, name: str, example: Array) -> None:
        self.graph, self.name, self.example = graph, name, example
        self.shape, self.ndim, self.dtype = example.shape, example.ndim, example.dtype

    def __len__(self) -> int:
        return len(self.example)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, out: object = None
    ) -> "TracedArray":
        with np.errstate(all="ignore"):
            example = ufunc(*map(_example, inputs))
        dtype = np.result_type(*map(_example, inputs)) if example.dtype == bool else example.dtype
        operator = "BitwiseAnd" if ufunc is np.bitwise_and and dtype != bool else _OPERATORS[ufunc]  # noqa: E721
        return self.graph.node(operator, [self.graph.tensor(x, dtype) for x in inputs], example)

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> object:
        if function is np.where:
            example = np.where(*map(_example, args))
            choices = [self.graph.tensor(x, example.dtype) for x in args[1:]]
            return self.graph.node("Where", [args[0], *choices], example)
        if function is np.concatenate:
            example = np.concatenate(list(map(_example, args[0])), **keywords)
            parts = [self.graph.tensor(x, example.dtype) for x in args[0]]
            return self.graph.node("Concat", parts, example, axis=keywords.get("axis", 0))
        if function is np.split and not len(args[1]):
            return [self]
        return NotImplemented

    def __getitem__(self, key: Any) -> "TracedArray":
        """Index by traced positions on the first axis, or by slices, new axes and one NumPy index."""
        if isinstance(key, TracedArray):
            return self.graph.node("Gather", [self, key], self.example[key.example])
        keys = [part for part in (key if isinstance(key, tuple) else [key]) if part is not None]
        if keys[0] is ...:
            keys = [slice(None)] * (self.ndim - len(keys) + 1) + keys[1:]
        result = self
        for axis, part in enumerate(keys):
            result = result._index_axis(axis, part)
        return result.reshape(self.example[key].shape)

    def astype(self, dtype: DTypeLike, copy: bool = False) -> "TracedArray":
        if self.dtype == dtype:
            return self
        return self.graph.node("Cast", [self], self.example.astype(dtype), to=_element_type(dtype))

    def take(self, positions: "TracedArray", axis: int) -> "TracedArray":
        return self.graph.node(
            "Gather", [self, positions], self.example.take(positions.example, axis), axis=axis
        )

    def dot(self, other: object) -> "TracedArray":
        return self @ other

    def reshape(self, *shape: Any) -> "TracedArray":
        example = self.example.reshape(*shape)
        if example.shape == self.shape:
            return self
        return self.graph.node("Reshape", [self, _integers(-1, *example.shape[1:])], example)

    def reshape_after(self, zero: "TracedArray") -> "TracedArray":
        """The same array, made to depend on `zero`, so that a runtime must compute that first."""
        return self.graph.node("Reshape", [self, zero + _integers(-1, *self.shape[1:])], self.example)

    def transpose(self, *axes: int) -> "TracedArray":
        return self.graph.node("Transpose", [self], self.example.transpose(axes), perm=axes)

    def sum(self, axis: int, keepdims: bool = False) -> "TracedArray":
        example = self.example.sum(axis, keepdims=keepdims)
        return self.graph.node("ReduceSum", [self, _integers(axis)], example, keepdims=keepdims)

    def max(self, axis: int, keepdims: bool = False) -> "TracedArray":
        example = self.example.max(axis, keepdims=keepdims)
        return self.graph.node("ReduceMax", [self, _integers(axis)], example, keepdims=keepdims)

    def argmax(self, axis: int) -> "TracedArray":
        return self.graph.node("ArgMax", [self], self.example.argmax(axis), axis=axis, keepdims=False)

    def softmax(self) -> "TracedArray":
        return self.graph.node("Softmax", [self], self.example, axis=-1)

    def _index_axis(self, axis: int, part: slice | int | Array) -> "TracedArray":
        if not isinstance(part, slice):
            positions = np.arange(self.shape[axis], dtype=np.int64)[part].reshape(-1)
            return self.graph.node("Gather", [self, positions], self.example.take(positions, axis), axis=axis)
        if part == slice(None):
            return self
        limits = part.start or 0, END if part.stop is None else part.stop, axis, part.step or 1
        example = self.example[(slice(None),) * axis + (part,)]
        return self.graph.node("Slice", [self, *map(_integers, limits)], example)


def _example(value: object) -> Any:
    return value.example if isinstance(value, TracedArray) else value


def _integers(*values: int) -> Array:
    return np.array(values, np.int64)


def _element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value_info(name: str, tensor: TracedArray, rows: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(tensor.dtype), [rows, *tensor.shape[1:]])
