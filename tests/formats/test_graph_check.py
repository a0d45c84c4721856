import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import rlexport
from rlexport.formats.graph_check import OPERATORS, check_graph


@pytest.fixture
def model(cartpole):
    return onnx.load(cartpole.path / "default_policy" / "act.onnx", load_external_data=False)


def check(model):
    check_graph(model.SerializeToString(), 10**6, "act.onnx")


def external(model, key, value):
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value


def add_subgraph(model):
    model.graph.node[0].attribute.append(
        helper.make_attribute("body", helper.make_graph([], "inner", [], []))
    )


def hide_external_file_in_a_constant(model):
    tensor = onnx.TensorProto()
    tensor.CopyFrom(model.graph.initializer[0])
    tensor.external_data[0].value = "notes.txt"
    model.graph.node.append(helper.make_node("Constant", [], ["extra"], value=tensor))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: setattr(model.graph.node[0], "op_type", "Loop"), "the operator 'Loop'"),
        (lambda model: setattr(model.graph.node[0], "domain", "com.microsoft"), "the domain 'com.microsoft'"),
        (lambda model: model.opset_import.add(domain="ai.onnx.ml", version=18), "the domain 'ai.onnx.ml'"),
        (lambda model: setattr(model.opset_import[0], "version", 21), "opset 21"),
        (add_subgraph, "a subgraph"),
        (lambda model: model.functions.add(name="f"), "a function"),
        (lambda model: model.graph.sparse_initializer.add(), "the graph field 15"),
        (lambda model: external(model, "location", "../spec.json"), "the external file '../spec.json'"),
        (hide_external_file_in_a_constant, "the external file 'notes.txt'"),
        (lambda model: external(model, "offset", "999999999"), "past the end"),
        (lambda model: external(model, "length", "-4"), "past the end"),
        (
            lambda model: model.graph.initializer[0].external_data.add(key="location", value="x"),
            "not one location",
        ),
    ],
)
def test_each_rule_refuses_by_name(model, change, cause):
    check(model)
    change(model)
    with pytest.raises(rlexport.Error, match=r"act\.onnx is refused") as caught:
        check(model)
    assert cause in str(caught.value)


def test_a_second_graph_field_is_checked_too(model):
    """Protobuf merges repeated messages, so a parser would see the appended node."""
    extra = onnx.ModelProto(graph=helper.make_graph([helper.make_node("If", [], [])], "more", [], []))
    with pytest.raises(rlexport.Error, match="'If'"):
        check_graph(model.SerializeToString() + extra.SerializeToString(), 10**6, "act.onnx")


def test_every_listed_operator_exists_in_the_opset():
    assert all(onnx.defs.get_schema(name, 18).domain == "" for name in OPERATORS)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.binary(min_size=1, max_size=40))
def test_noise_is_refused_or_holds_nothing(data):
    try:
        check_graph(b"\x3a" + bytes([len(data)]) + data, 0, "act.onnx")
    except rlexport.Error as error:
        assert "act.onnx" in str(error)
