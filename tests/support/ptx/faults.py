"""The two ways in which executing a kernel can fail."""

import numpy as np


class Fault(Exception):
    """A chip would refuse the kernel, trap, hang, or give a result that depends on luck."""


class NotModelled(Exception):
    """The kernel may be right, but it uses something that the interpreter does not know."""


def require(condition, message):
    if not np.asarray(condition).all():
        raise Fault(message)


def forbid(condition, message):
    if np.asarray(condition).any():
        raise Fault(message)
