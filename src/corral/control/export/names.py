"""A table's values in an ONNX file: inputs that take words and missing numbers, and named actions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corral.control.export.onnx import input_name
from corral.data.names import MISSING


def add(
    path: Path,
    texts: Mapping[str, Sequence[str]],
    fills: Mapping[tuple[str, ...], Sequence[float]],
    action_names: Sequence[Any],
) -> None:
    """`texts` has each text column's values in the order of their numbers. Any other gets the next.

    `fills` has, by the path of an input, the numbers that replace NaN.
    """
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    model = onnx.load(path)
    graph = model.graph
    inputs = {value.name: value for value in graph.input}
    for column, known in texts.items():
        name = input_name((column,))
        coded = _rename(graph, name)
        inputs[name].type.tensor_type.elem_type = TensorProto.STRING
        empty = known.index(MISSING) if MISSING in known else len(known)
        table: dict[str, Any] = {"keys_strings": [*known, ""], "values_int64s": [*range(len(known)), empty]}
        graph.node.insert(
            0,
            helper.make_node(
                "LabelEncoder", [name], [coded], domain="ai.onnx.ml", default_int64=len(known), **table
            ),
        )
    for within, numbers in fills.items():
        name = input_name(within)
        filled, is_missing = _rename(graph, name), f"inner/is_missing/{name}"
        graph.initializer.append(
            fill := numpy_helper.from_array(np.array(numbers, "f"), f"inner/fill/{name}")
        )
        graph.node.insert(0, helper.make_node("Where", [is_missing, fill.name, name], [filled]))
        graph.node.insert(0, helper.make_node("IsNaN", [name], [is_missing]))
    if texts:
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    if action_names:
        names = np.array(action_names, object if isinstance(action_names[0], str) else None)
        graph.initializer.append(listed := numpy_helper.from_array(names, "inner/action_names"))
        graph.node.append(helper.make_node("Gather", [listed.name, _rename(graph, "action")], ["action"]))
        graph.output[0].type.tensor_type.elem_type = listed.data_type
    onnx.save(model, path)


def _rename(graph: Any, name: str) -> str:
    """Give the value another name inside the graph, which frees this one."""
    inner = f"inner/coded/{name}"
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [inner if own == name else own for own in names]
    return inner
