"""Pickles name modules, which have moved since the first release."""

from helpers import run_python

# A tensor, a variable and an error, with the names and the state that the first release wrote.
FIRST_RELEASE = (
    b"(cbuiltins\ngetattr\n(crabbet.tensors\nTensor\nVholding\ntR(cnumpy\narange\n(I2\ntRtRp0\n"
    b"ccopyreg\n_reconstructor\n(crabbet.variable\nVariable\ncbuiltins\nobject\nNtR"
    b"(dV_cell\ncrabbet.state\nCell\n(g0\ntRsVshape\n(I2\ntsVdtype\nVint64\nsb"
    b"crabbet.errors\nShapeError\n(Vtoo wide\ntRt."
)


def test_a_pickle_of_the_first_release_opens_before_rabbet_is_imported():
    script = f"""
        import pickle
        tensor, variable, error = pickle.loads({FIRST_RELEASE!r})
        import rabbet
        rabbet.jit(lambda: variable.assign_add(tensor))()
        print(tensor.tolist(), variable.tolist(), type(error) is rabbet.ShapeError)
    """
    assert run_python(script).stdout == "[0, 1] [0, 2] True\n"
