"""The Keras models of tests/random_models.py, which must compute the shapes that they declare."""

import os
from unittest import mock

import random_models


def check(dice):
    with mock.patch.dict(os.environ, RABBET_EXECUTOR="numpy"):  # Shapes are settled before any C.
        random_models.check([dice.number])
