"""The ONNX graph of a network with its decoder, and the same inside a graph that goes from an image to its boxes."""

import logging
import warnings

import numpy as np
import onnx
import onnx.inliner
import onnxscript
import onnxscript.optimizer
import torch
from onnx import ModelProto, TensorProto, helper, numpy_helper

from pipeline.deployment import graph_steps
from pipeline.imaging.images import Size
from pipeline.inference.end_to_end import threshold_inputs
from pipeline.inference.predictor import Predictor
from pipeline.store.onnx_card import OnnxCard

_OPSET = helper.make_opsetid("", 18)


def plain_graph(predictor: Predictor, size: Size) -> ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            predictor.eval(),
            (torch.zeros(2, 3, size[1], size[0]),),
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=_OPSET.version,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return _with_gates_apart(program.model_proto)


def _with_gates_apart(model: ModelProto) -> ModelProto:
    """OpenCV takes any product with a HardSigmoid for a HardSwish, and so would break MobileNet's channel gates."""
    nodes = model.graph.node
    for index, gate in reversed(list(enumerate(nodes))):
        if gate.op_type == "HardSigmoid":
            name, gate.output[0] = gate.output[0], f"{gate.output[0]}_gate"
            nodes.insert(index + 1, helper.make_node("Relu", gate.output, [name], f"{gate.name}_apart"))
    return model


def end_to_end_graph(plain: ModelProto, card: OnnxCard, conf: float, iou: float, max_detections: int) -> ModelProto:
    constants = {"size": np.array(card.size[::-1]), **threshold_inputs(conf, iou, max_detections)}
    if card.tiling:
        constants |= {"tile_scale": np.array(card.tiling.scale, float), "overlap": np.array(card.tiling.overlap, float)}
    domain = graph_steps.steps.domain
    outputs = [
        helper.make_tensor_value_info("boxes", TensorProto.FLOAT, ["detections", 4]),
        helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["detections"]),
        helper.make_tensor_value_info("classes", TensorProto.INT64, ["detections"]),
    ]
    graph = helper.make_graph(
        [
            helper.make_node("tiled" if card.tiling else card.resize, ["image", *constants], ["rows"], domain=domain),
            helper.make_node("columns", ["rows"], [output.name for output in outputs], domain=domain),
        ],
        "detector",
        [helper.make_tensor_value_info("image", TensorProto.UINT8, ["height", "width", 3])],
        outputs,
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    weights = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in plain.graph.initializer]
    nodes = [*weights, *plain.graph.node]
    functions = [helper.make_function(domain, "network", ["images"], ["boxes", "scores"], nodes, [_OPSET])]
    functions += [
        step.to_function_proto() for step in vars(graph_steps).values() if isinstance(step, onnxscript.OnnxFunction)
    ]
    opsets = [_OPSET, helper.make_opsetid(domain, 1)]
    model = onnx.inliner.inline_local_functions(helper.make_model(graph, opset_imports=opsets, functions=functions))
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)  # ONNX Runtime warns of the literals' casts.
    onnxscript.optimizer.remove_unused_nodes(model)
    return model


def as_file(model: ModelProto, card: OnnxCard) -> bytes:
    """With our metadata alone, and the lowest IR version that the opset allows, since older runtimes refuse later."""
    described = onnxscript.ir.from_proto(model)
    described.ir_version = helper.find_min_ir_version_for([_OPSET])
    for domain in set(described.opset_imports) - {_OPSET.domain}:
        del described.opset_imports[domain]
    described.metadata_props.clear()
    described.metadata_props.update(card.as_metadata())
    described.graph.metadata_props.clear()
    for node in described.graph.all_nodes():
        node.doc_string = None
        node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported it.
        for value in (*node.outputs, *filter(None, node.inputs)):
            value.metadata_props.clear()
    return onnxscript.ir.to_proto(described).SerializeToString()
