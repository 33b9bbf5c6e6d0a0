"""A kernel's arguments, declared once for the Python that fills them and the C that reads them.

A field is an `int`, a named tuple of those, another `Struct`, or a `Sequence` of any of these.
Each number becomes a word of 64 bits. A sequence becomes two words, its length and the distance to
its items, which follow all the fields. `LIST` and `ITEMS` in kernel.h read that.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, dataclass_transform, get_args, get_origin


class _Field(NamedTuple):
    name: str
    kind: type
    is_list: bool = False


@dataclass_transform(kw_only_default=True)
class Struct:
    """A subclass lists its fields as annotations. They can be given only by name."""

    _fields: ClassVar[tuple[_Field, ...]]
    _names: ClassVar[frozenset[str]]

    def __init_subclass__(cls) -> None:
        cls._names = frozenset(cls.__annotations__)
        cls._fields = tuple(
            _Field(name, get_args(kind)[0], is_list=True)
            if get_origin(kind) is Sequence
            else _Field(name, kind)
            for name, kind in cls.__annotations__.items()
        )

    def __init__(self, **values: Any) -> None:
        if values.keys() != self._names:
            wrong = values.keys() ^ self._names
            raise TypeError(f"{type(self).__name__}: {sorted(wrong)} missing or unknown.")
        self.__dict__ = values

    def words_with(self, **changed: Any) -> list[int]:
        return type(self)(**{**self.__dict__, **changed}).words()

    def words(self) -> list[int]:
        words: list[int] = []
        lists: list[tuple[int, type, Sequence[Any]]] = []
        _append(self, type(self), words, lists)
        for position, kind, items in lists:
            words[position + 1] = len(words) - position
            if kind is int:
                words += items
            else:
                for item in items:
                    _append(item, kind, words, lists)
        return words


def _append(
    value: Any, kind: type, words: list[int], lists: list[tuple[int, type, Sequence[Any]]]
) -> None:
    """Add the fields of `value` to `words`, and leave the items of its sequences in `lists`."""
    if type(value) is not kind:
        raise TypeError(f"A kernel's arguments hold {value!r} where {kind.__name__} belongs.")
    if isinstance(value, tuple):
        words += value
        return
    assert isinstance(value, Struct)
    values = value.__dict__
    for name, inner, is_list in value._fields:
        if is_list:
            lists.append((len(words), inner, values[name]))
            words += len(values[name]), 0
        elif inner is int:
            words.append(values[name])
        else:
            _append(values[name], inner, words, lists)


def word_positions(struct: type[Struct], **lengths: int) -> tuple[dict[str, int], int]:
    """For a struct of numbers and of sequences of so many numbers: the word at which each field's
    numbers start, and the words in all. Generated code reads those with no indirection."""
    positions, head = {}, 0
    end = sum(2 if field.is_list else 1 for field in struct._fields)
    for name, kind, is_list in struct._fields:
        assert kind is int
        positions[name] = end if is_list else head
        head, end = (head + 2, end + lengths[name]) if is_list else (head + 1, end)
    return positions, end


def _fields_of(record: Any) -> Sequence[_Field]:
    if issubclass(record, Struct):
        return record._fields
    return [_Field(name, int) for name in record._fields]


def _innermost_first(records: Iterable[type]) -> Iterator[type]:
    for record in records:
        if record is not int:
            yield from _innermost_first(field.kind for field in _fields_of(record))
            yield record


def declare(structs: Iterable[type[Struct]]) -> list[str]:
    """Lines of C or CUDA. They have guards, so that sources which share a struct can be joined."""
    lines = []
    for record in dict.fromkeys(_innermost_first(structs)):
        members = []
        for name, kind, is_list in _fields_of(record):
            c_type = "i64" if kind is int else kind.__name__
            members.append(f"LIST({c_type}) {name};" if is_list else f"{c_type} {name};")
        guard = f"HAS_{record.__name__}"
        typedef = f"typedef struct {{ {' '.join(members)} }} {record.__name__};"
        lines += [f"#ifndef {guard}", f"#define {guard}", typedef, "#endif"]
    return lines


def define(constants: Mapping[str, int | str]) -> list[str]:
    return [f"#define {name} {value}" for name, value in constants.items()]
