"""Stores tasks and options as JSON with sorted keys, and records each dict's original key order separately."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel

from evalplane.domain.base import canonical_json

KeyOrders = Sequence[Sequence[str]]


def as_json(model: BaseModel, exclude: set[str] | None = None) -> Any:
    """Dumps the model with its sets sorted, since set order varies between processes and would change the digest."""

    def in_order(dumped: Any, own: Any) -> Any:
        if isinstance(dumped, list) and isinstance(own, set | frozenset):
            return sorted(dumped, key=canonical_json)
        if isinstance(dumped, list) and isinstance(own, list | tuple) and len(dumped) == len(own):
            return list(map(in_order, dumped, own))
        if isinstance(dumped, dict) and isinstance(own, dict) and len(dumped) == len(own):
            return dict(zip(dumped, map(in_order, dumped.values(), own.values()), strict=True))
        return dumped

    dumped = json.loads(model.model_dump_json(exclude=exclude, by_alias=True))
    try:
        return in_order(dumped, model.model_dump(exclude=exclude, by_alias=True))
    except TypeError:  # A set of models cannot be dumped to Python values.
        return dumped


def key_orders(model: BaseModel, dumped: dict[str, Any], exclude: set[str] | None = None) -> KeyOrders:
    """The keys of each object in `dumped`. Empty if the model comes out the same from sorted keys."""
    orders = [list(table) for table in _tables(dumped)]
    if all(keys == sorted(keys) for keys in orders[1:]):  # `orders[0]` is the model's own fields.
        return ()
    try:
        restored = as_json(type(model).model_validate_json(canonical_json(dumped)), exclude)
    except ValueError:
        return orders
    return () if json.dumps(restored) == json.dumps(dumped) else orders


def in_own_order(stored: Any, orders: KeyOrders) -> Any:
    remaining = iter(orders)

    def ordered(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: ordered(value[key]) for key in next(remaining)}
        return [ordered(item) for item in value] if isinstance(value, list) else value

    return ordered(stored) if orders else stored


def _tables(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tables(item)
