"""A row for each function of `keras.ops`. A row's key is the function's name, then any remark."""

from op_table import core, image, linalg, math, nn, numpy

ROWS = {**core.ROWS, **image.ROWS, **linalg.ROWS, **math.ROWS, **nn.ROWS, **numpy.ROWS}
