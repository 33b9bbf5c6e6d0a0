"""Checks and runs exported ONNX models."""

import collections

import onnx
import onnxruntime
import optree

from rabbet.export.onnx.model import build_model


def to_onnx(*arguments):
    return build_model(*arguments).whole()


def runner(proto):
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [x.name for x in proto.graph.input]
    return lambda x: session.run(None, dict(zip(names, optree.tree_leaves(x), strict=True)))


def operators(proto):
    """How often the model applies each, outside its loops and branches."""
    return collections.Counter(node.op_type for node in proto.graph.node)
