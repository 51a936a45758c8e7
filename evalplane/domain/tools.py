"""Makes a tool of a typed Python function."""

import inspect
import json
import typing
from collections.abc import Awaitable, Callable, Collection
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from evalplane.domain.agents import Content, Tool, ToolError
from evalplane.domain.text import shorten

_PART_TYPES = ("text", "image_url")


class _WithoutTitles(GenerateJsonSchema):
    """Omits field titles from a schema, since they would only cost tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def make_tool(
    function: Callable[..., Any], call: Callable[..., Awaitable[Any]] | None = None, hidden: Collection[str] = ()
) -> Tool:
    """Builds a tool whose schema is the function's signature and whose description is its docstring.

    If `call` is given, it receives the validated arguments instead of `function`, and supplies the parameters that are
    `hidden` from the model.
    """
    model, schema = _read_signature(getattr(function, "__func__", function), inspect.ismethod(function), tuple(hidden))

    async def invoke(given: dict[str, Any]) -> Content:
        try:
            arguments = model.model_validate(given)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()[:10])
            raise ToolError(shorten("; ".join(problems), 2000)) from None
        named = {field.alias or name: getattr(arguments, name) for name, field in model.model_fields.items()}
        return to_content(await (call or function)(**named))

    return Tool(function.__name__, inspect.getdoc(function) or "", schema, invoke)


def to_content(result: Any) -> Content:
    """Converts a tool's result to message content. Text and content parts are kept, and anything else becomes JSON."""
    if isinstance(result, str):
        return result
    items = result if isinstance(result, list | tuple) else [result]
    if any(map(_is_part, items)):
        return [item if _is_part(item) else {"type": "text", "text": str(item)} for item in items]
    return "" if result is None else json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in _PART_TYPES and value["type"] in value


@lru_cache(256)
def _read_signature(
    function: Callable[..., Any], is_method: bool, hidden: tuple[str, ...]
) -> tuple[type[BaseModel], dict[str, Any]]:
    hints = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in list(inspect.signature(function).parameters.items())[is_method:]:
        if name in hidden:
            continue
        if name not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"the tool {function.__name__} needs a type and a name for its parameter {name}")
        default = ... if parameter.default is parameter.empty else parameter.default
        # By alias, since a parameter may well be called `json`, `copy` or `schema`.
        fields[f"argument_{name}"] = (hints[name], Field(default, alias=name))
    model = create_model(function.__name__, __config__=ConfigDict(extra="forbid"), **fields)
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    del schema["title"]
    return model, schema
