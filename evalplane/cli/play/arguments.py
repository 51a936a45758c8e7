"""Turns a tool's JSON Schema into the fields of a form, and what was typed back into arguments."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from jsonschema import Draft202012Validator, validators
from referencing import Registry

from evalplane.domain.text import shorten

Kind = Literal["text", "integer", "number", "choice", "json"]

_COMBINING = {"anyOf", "oneOf", "allOf", "patternProperties", "if", "not"}
_SIMPLE: dict[str, Kind] = {"string": "text", "integer": "integer", "number": "number"}
_DEEPEST_REFERENCE = 20


class Invalid(Exception):
    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    is_required: bool
    is_nullable: bool
    choices: tuple[Any, ...]
    hint: str

    def parse(self, typed: str) -> Any:
        """For a choice, `typed` is its JSON."""
        if self.kind == "text":
            return typed
        if not typed.strip():
            raise Invalid("choose a value" if self.kind == "choice" else "needs a value", self.name)
        if self.kind in ("choice", "json"):
            return parse_json(typed, self.name)
        for number in (int, float)[: 1 + (self.kind == "number")]:
            try:
                value = number(typed)
                if math.isfinite(value):
                    return value
            except (ValueError, OverflowError):
                continue
        raise Invalid("should be a whole number" if self.kind == "integer" else "should be a number", self.name)


def form_fields(schema: Any) -> list[Field] | None:
    """The form's fields, or None if a form cannot express all that the schema allows."""
    root = _resolved(schema, schema)
    properties, required = root.get("properties"), root.get("required", ())
    is_plain = root.get("type", "object") == "object" and not _COMBINING & root.keys()
    if not (is_plain and isinstance(properties, dict) and isinstance(required, list | tuple)):
        return [] if is_plain and root.get("additionalProperties") is False else None
    if root.get("additionalProperties", False) is not False or any(name not in properties for name in required):
        return None
    return [
        _field(name, _resolved(subschema, schema), name in required, schema) for name, subschema in properties.items()
    ]


def parse_json(typed: str, field: str | None = None) -> Any:
    def finite(text: str) -> float:
        number = float(text)
        if not math.isfinite(number):
            raise ValueError(f"{shorten(text)} is not a number")
        return number

    try:
        return json.loads(typed, parse_constant=finite, parse_float=finite)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"not valid JSON: {error}", field) from None


def violations(schema: Any, arguments: Any) -> Iterator[Invalid]:
    """Validates the arguments without following external references. A schema that cannot be checked accepts
    anything."""
    try:
        validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        errors = list(validator.iter_errors(arguments))
    except Exception:
        return
    for error in errors:
        path = [*map(str, error.absolute_path)]
        place = f"at {'.'.join(path)}: " if len(path) > 1 else ""
        yield Invalid(place + shorten(error.message, 300), path[0] if path else None)


def _field(name: str, schema: dict[str, Any], is_required: bool, root: Any) -> Field:
    options = [_resolved(option, root) for option in schema.get("anyOf") or schema.get("oneOf") or ()]
    types = schema.get("type")
    if isinstance(types, list):
        options = [{**schema, "type": type_name} for type_name in types]
    others = [option for option in options if option.get("type") != "null"]
    own = others[0] if len(others) == 1 else {} if others else schema
    choices = (True, False) if own.get("type") == "boolean" else [own["const"]] if "const" in own else own.get("enum")
    choices = tuple(choices) if isinstance(choices, list | tuple) else ()
    kind = "choice" if choices else _SIMPLE.get(str(own.get("type")), "json")
    default = f"default {json.dumps(schema['default'])}" if "default" in schema else ""
    shape = f"JSON: {shorten(json.dumps(schema), 200)}" if kind == "json" else "" if choices else own["type"]
    hint = "; ".join(filter(None, [shape, default, str(schema.get("description", ""))]))
    return Field(name, kind, is_required, len(others) < len(options), choices, hint)


def _resolved(schema: Any, root: Any) -> dict[str, Any]:
    for _ in range(_DEEPEST_REFERENCE):
        if not (isinstance(schema, dict) and str(schema.get("$ref")).startswith("#/")):
            break
        target = root
        for part in schema["$ref"].split("/")[1:]:
            target = target.get(part, {}) if isinstance(target, dict) else {}
        schema = (target if isinstance(target, dict) else {}) | {
            key: value for key, value in schema.items() if key != "$ref"
        }
    return schema if isinstance(schema, dict) else {}
