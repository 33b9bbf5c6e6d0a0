"""Rabbet's transforms, and the same in plain Python, which needs nothing but the tape."""

import rabbet as rb
from rabbet.transforms.batching import vectorized_map
from rabbet.transforms.remat import remat


class Transformed:
    cond, scan, while_loop, remat = map(staticmethod, (rb.cond, rb.scan, rb.while_loop, remat))

    @staticmethod
    def map(function, xs):
        return vectorized_map(lambda items: [function(*items)], [xs], xs.shape[0])[0]

    @staticmethod
    def with_gradient_of_sine(function, x):
        @rb.custom_gradient
        def wrapped(x):
            return function(x), lambda upstream: upstream * rb.cos(x)

        return wrapped(x)


class Plain:
    @staticmethod
    def cond(condition, if_true, if_false):
        return if_true() if condition else if_false()

    @staticmethod
    def scan(function, carry, xs, reverse=False):
        ys = [None] * xs.shape[0]
        for i in sorted(range(len(ys)), reverse=reverse):
            carry, ys[i] = function(carry, xs[i])
        return carry, rb.stack(ys)

    @staticmethod
    def while_loop(condition, body, carry, maximum_iterations=None):
        iterations = 0
        while (maximum_iterations is None or iterations < int(maximum_iterations)) and condition(
            carry
        ):
            carry, iterations = body(carry), iterations + 1
        return carry

    @staticmethod
    def remat(function):
        return function

    @staticmethod
    def map(function, xs):
        return rb.stack([function(xs[i]) for i in range(xs.shape[0])])

    @staticmethod
    def with_gradient_of_sine(function, x):
        return rb.stop_gradient(function(x) - rb.sin(x)) + rb.sin(x)
