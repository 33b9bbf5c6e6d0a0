"""A pickle names the modules of its classes, so those that users' pickles name must stay known."""

import sys

from rabbet.core import errors, state, tensors
from rabbet.ops import variable

_OLD_PATHS = {"errors": errors, "state": state, "tensors": tensors, "variable": variable}


def keep_old_paths() -> None:
    sys.modules.update({f"rabbet.{name}": module for name, module in _OLD_PATHS.items()})
