"""Products whose best order depends on a size that an export leaves free."""

import keras
import numpy as np
import onnxruntime
from keras import ops

from helpers import assert_close, normal


def test_a_free_size_does_not_change_the_order_of_a_product(tmp_path):
    inputs, matrix = keras.Input((None, 64)), normal(64, 64)
    mixed = ops.einsum("bnd,bmd,bme->ben", inputs, inputs, inputs)
    model = keras.Model(inputs, ops.matmul(matrix, mixed))
    x, path = normal(2, 5, 64), str(tmp_path / "model.onnx")
    model(x)
    model.export(path, format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(path)
    (result,) = session.run(None, {session.get_inputs()[0].name: x})
    assert_close(result, matrix @ np.einsum("bnd,bmd,bme->ben", x, x, x), 1e-4)
