"""JSON has no tuples, sets or complex numbers. This restores them for the MBPP+ tasks that take them."""

from collections.abc import Callable
from typing import Any

_Convert = Callable[[Any], Any]


def _unchanged(value: Any) -> Any:
    return value


def _container(container: _Convert, item: _Convert) -> _Convert:
    return lambda items: container(map(item, items))


def _each(argument: _Convert) -> _Convert:
    return _container(list, argument)


def _leading(*converters: _Convert) -> _Convert:
    """Converts the first arguments, and leaves the rest."""

    def convert(arguments: list[Any]) -> list[Any]:
        head, rest = arguments[: len(converters)], arguments[len(converters) :]
        return [converter(argument) for converter, argument in zip(converters, head, strict=True)] + rest

    return convert


def _tuple_if_list(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _tuples_throughout(value: Any) -> Any:
    return tuple(map(_tuples_throughout, value)) if isinstance(value, list) else value


def _set_or_empty_dict(value: Any) -> Any:
    return set(value) if isinstance(value, list) and value else {}


def _tuple_values(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) for key, value in mapping.items()}


_SHAPES: list[tuple[_Convert, str]] = [
    (_each(tuple), "2 116 132 143 222 261 273 394 399 421 424 429 470 560 579 596 616 630 726 740 744 809"),
    (_each(_container(list, tuple)), "63 64 70 94 120 237 272 299 400 409 417 438 473 614 780"),
    (_each(_container(tuple, tuple)), "259 401 445"),
    (_each(_tuples_throughout), "580 615 791"),
    (_leading(tuple), "250 307 405 446 617 720 763 808"),
    (_leading(_unchanged, tuple), "106 750"),
    (_leading(_container(list, tuple)), "75 413 444 753"),
    (_leading(_container(tuple, _tuple_if_list)), "278"),
    (_leading(_container(list, _set_or_empty_dict)), "115"),
    (_leading(_tuple_values), "722"),
    (_leading(float, complex), "124"),
    (_leading(complex), "252"),
]
_BY_TASK = {f"Mbpp/{number}": convert for convert, numbers in _SHAPES for number in numbers.split()}


def restore_types(task_id: str, inputs: list[list[Any]]) -> list[list[Any]]:
    convert = _BY_TASK.get(task_id)
    return list(map(convert, inputs)) if convert else inputs
