"""What passes between the policy and a tool: arguments become what the type hints say, and a result becomes text."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Annotated, Any, get_type_hints

from pydantic import AfterValidator, ConfigDict, ValidationError, validate_call
from pydantic_core import to_jsonable_python

from ...usercode.faults import Raised

Arguments = Mapping[str, Any]

_CONVERSIONS = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False)


def converter(tool: Callable[..., Any], schema: Mapping[str, Any]) -> Callable[[Arguments], Arguments]:
    """From the arguments that a policy wrote to the tool's. Bad ones raise a `Raised` that it can learn from."""
    name, shown = schema["function"]["name"], schema["function"]["parameters"]["properties"]
    parameters = [parameter for parameter in inspect.signature(tool).parameters.values() if parameter.name in shown]
    hints = get_type_hints(tool, include_extras=True)
    for parameter in parameters:
        hint: Any = hints[parameter.name]
        if choices := shown[parameter.name].get("enum"):  # a docstring may list them where the hint doesn't
            hint = Annotated[hint, AfterValidator(partial(_one_of, choices))]
        hints[parameter.name] = hint | None if parameter.default is None else hint

    def keywords(**arguments: Any) -> Arguments:
        return arguments

    keywords.__annotations__, vars(keywords)["__signature__"] = hints, inspect.Signature(parameters)
    validated = validate_call(config=_CONVERSIONS)(keywords)

    def converted(arguments: Arguments) -> Arguments:
        try:
            return validated(**arguments)
        except ValidationError as error:
            causes = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise Raised(f"Bad arguments for {name}. {causes}.", "", ()) from None

    return converted


def _one_of(choices: list[Any], value: Any) -> Any:
    plain = to_jsonable_python(value)
    if plain not in (None, *choices) and not (isinstance(plain, list) and all(item in choices for item in plain)):
        raise ValueError(f"it must be one of {json.dumps(choices, ensure_ascii=False)}")
    return value


def is_text_parts(value: Any) -> bool:
    """TRL's form for a message's content."""
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in value)


def as_text(value: Any) -> str:
    """Data becomes JSON. Text stays as it is, and so does what only has a text to show, such as a date."""
    if is_text_parts(value):
        value = "".join(str(part["text"]) for part in value)
    try:
        text = json.dumps(value, ensure_ascii=False, default=_as_data)
    except TypeError:  # for a key, such as a date
        text = json.dumps(to_jsonable_python(value, fallback=_as_data), ensure_ascii=False)
    return (json.loads(text) if text.startswith('"') else text).encode(errors="backslashreplace").decode()


def tool_schema(name: str, description: str | None, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Of a server's tool, in the form that chat templates read."""
    function = {"name": name, "description": description or "", "parameters": {"properties": {}, **parameters}}
    return {"type": "function", "function": function}


def content_text(result: Mapping[str, Any]) -> str:
    """Of an MCP tool's result. A part that has no text, such as an image, is only named."""

    def text(part: Mapping[str, Any]) -> str:
        return (part.get("resource") or part).get("text", part.get("uri") or f"[{part.get('type')}, not shown]")

    return as_text("\n".join(map(text, result["content"])) or result.get("structured_content") or "")


def _as_data(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if is_dataclass(value):  # what it keeps out of its text may be the task's secret
        has_text = type(value).__str__ is not object.__str__
        return str(value) if has_text else {each.name: getattr(value, each.name) for each in fields(value) if each.repr}
    method = getattr(value, "to_dict", None) or getattr(value, "tolist", None)  # of a table or an array
    return method() if method else to_jsonable_python(value, fallback=str)
