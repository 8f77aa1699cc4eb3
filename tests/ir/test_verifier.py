import pytest

import einloom as el
from einloom._ir.graph import Graph, Operation
from einloom._ir.value import Value
from einloom._ir.verifier import verify


def _graph():
    return el.trace(lambda x, y: el.exp(x) + x, el.spec("float32", (3,)), el.spec("float32", (4,)))._graph


def test_an_operation_out_of_order_is_found():
    graph = _graph()
    with pytest.raises(el.Error, match="before it is defined"):
        verify(Graph(graph.inputs, graph.operations[::-1], graph.outputs))


def test_a_value_defined_twice_is_found():
    graph = _graph()
    with pytest.raises(el.Error, match="defined twice"):
        verify(Graph(graph.inputs, graph.operations * 2, graph.outputs))


def test_a_wrong_result_type_is_found():
    graph = _graph()
    x, y = graph.inputs
    wrong = Operation(graph.operations[0].primitive, [x], [Value(y.type, y.scope)], None)
    with pytest.raises(el.Error, match=r"exp gives \[float32\[3\]\]"):
        verify(Graph(graph.inputs, [wrong], wrong.results))
