"""What a function does with the names that it loads, read from its bytecode.

`settings["rate"]` depends on one item, and `x.shape` on no element. Any use that is not recognized
gives a shorter path, and so a guard on more than was needed, never on less.
"""

import collections
import dis
import functools
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple


class Hop(NamedTuple):
    is_item: bool  # Or else an attribute.
    key: Any


Path = tuple[Hop, ...]
WHOLE: frozenset[Path] = frozenset([()])


class Loads(NamedTuple):
    """For each name, the accesses that follow it."""

    globals: dict[str, set[Path]]
    cells: dict[str, set[Path]]
    attributes: dict[str, set[Path]]


_ATTRIBUTE, _CONSTANT = ("LOAD_ATTR", "LOAD_METHOD"), ("LOAD_CONST", "LOAD_SMALL_INT")
_CALL = ("PRECALL", "CALL")


def _path_after(code: Sequence[dis.Instruction], i: int) -> Path:
    """A load is never the last instruction, so each look ahead finds one."""
    load, first = code[i], code[i + 1]
    if first.opname in _CALL and code[i - 1].argval == "len" and load.opname != "LOAD_METHOD":
        return (Hop(False, "__len__"),)
    if first.opname in _CONSTANT:
        second = code[i + 2]
        if second.opname == "BINARY_SUBSCR" or second.argrepr == "[]":
            return (Hop(True, first.argval), *_path_after(code, i + 2))
    elif first.opname in _ATTRIBUTE:
        if first.argval == "get" and code[i + 2].opname in _CONSTANT:
            has_default = code[i + 3].opname in _CONSTANT
            if code[i + 3 + has_default].opname in _CALL:
                return (Hop(True, code[i + 2].argval),)
        return (Hop(False, first.argval), *_path_after(code, i + 1))
    return ()


@functools.lru_cache(maxsize=4096)
def loads(code: CodeType) -> Loads:
    """Those of `code`, and of the functions that it defines."""
    found = Loads(*(collections.defaultdict[str, set[Path]](set) for _ in Loads._fields))
    tables = {"LOAD_GLOBAL": found.globals, "LOAD_DEREF": found.cells}
    tables |= dict.fromkeys(_ATTRIBUTE, found.attributes)
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for i, instruction in enumerate(instructions):
        if instruction.opname in tables:
            tables[instruction.opname][instruction.argval].add(_path_after(instructions, i))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for table, more in zip(found, loads(inner)):
                for name, paths in more.items():
                    table[name] |= paths
    return found


def paths_from_attribute(code: CodeType, name: str) -> frozenset[Path]:
    """What `code` does with an attribute that it has been seen to read."""
    paths = None if "getattr" in code.co_names else loads(code).attributes.get(name)
    return frozenset(paths) if paths else WHOLE
