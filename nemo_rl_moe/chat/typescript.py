"""Declare tools as TypeScript types, the form in which Kimi K2.5 was trained to see them.

Its chat template takes that text as a variable. The publisher's tokenizer computes it in code that
comes with the model, which we never run.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

VARIABLE = "tools_ts_str"
Schema = Mapping[str, Any]

_STEP = "  "
_OWN_TYPE = "parameters"  # the name of a schema that refers to itself
_IN_A_UNION = {"integer": "number", "object": "{}", "array": "Array<any>"}
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def declarations(tools: Sequence[Schema]) -> str | None:
    """Return the text, or None for a schema that has no such form. The template then shows JSON."""
    try:
        functions = "".join(_function(tool.get("function", tool)) for tool in tools)
    except (AttributeError, KeyError, TypeError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


def _function(function: Schema) -> str:
    parameters, text = function.get("parameters") or {}, ""
    if '"$ref": "#"' in json.dumps(parameters):
        fields = [_field(parameters, name, _STEP) for name in sorted(parameters["properties"])]
        text, signature = f"interface {_OWN_TYPE} {_braced(fields, '')}\n", _OWN_TYPE
    else:
        signature = _object(parameters, "")
    for name, schema in sorted(parameters.get("$defs", {}).items()):
        text += f"{_comment(schema.get('description'), '')}interface {name} {_type(schema, '')}\n"
    text += _comment(function.get("description"), "")
    return f"{text}type {function['name']} = (_: {signature}) => any;\n"


def _type(schema: Schema | bool, indent: str) -> str:
    if isinstance(schema, bool) or not schema:
        return "null" if schema is False else "any"
    if "$ref" in schema:
        return _OWN_TYPE if schema["$ref"] == "#" else schema["$ref"].rpartition("/")[2]
    if "anyOf" in schema:
        return " | ".join(_type(each, indent) for each in schema["anyOf"])
    if "enum" in schema:
        return " | ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in schema["enum"])
    kind = schema["type"]
    if isinstance(kind, list):
        return " | ".join(_IN_A_UNION.get(each, each) for each in map(str, kind))
    if kind == "object":
        return _object(schema, indent)
    if kind == "array":
        item, inner = schema.get("items") or True, indent + _STEP
        if notes := _notes(item, inner):
            return f"Array<\n{notes}{inner}{_type(item, inner)}\n{indent}>"
        return f"Array<{_type(item, indent)}>"
    return "number" if kind == "integer" else kind


def _object(schema: Schema, indent: str) -> str:
    """Write an object's required fields, then its optional ones, each in the order of names."""
    required, inner = schema.get("required", ()), indent + _STEP
    names = sorted(schema.get("properties", ()), key=lambda name: (name not in required, name))
    fields = [_field(schema, name, inner) for name in names]
    if (others := schema.get("additionalProperties")) is not None:
        kind = "never" if others is False else _type(others, inner)
        fields.append(f"{inner}[k: string]: {kind}")
    return _braced(fields, indent)


def _braced(fields: Sequence[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _field(parent: Schema, name: str, indent: str) -> str:
    schema = parent["properties"][name]
    notes, mark = _notes(schema, indent), "" if name in parent.get("required", ()) else "?"
    if not isinstance(schema, bool) and (default := schema.get("default")) is not None:
        as_json = json.dumps(default, ensure_ascii=False, sort_keys=True)
        notes += f"{indent}// Default: {default if isinstance(default, bool) else as_json}\n"
    return f"{notes}{indent}{name}{mark}: {_type(schema, indent)}"


def _notes(schema: Schema | bool, indent: str) -> str:
    """Write the comments that give a value's description and its limits."""
    if isinstance(schema, bool):
        return ""
    notes = _comment(schema.get("description"), indent)
    if isinstance(kind := schema.get("type"), str) and not {"$ref", "anyOf", "enum"} & {*schema}:
        limits = [f"{key}: {schema[key]}" for key in _LIMITS.get(kind, ()) if key in schema]
        notes += _comment(", ".join(limits), indent)
    return notes


def _comment(text: str | None, indent: str) -> str:
    lines = text.split("\n") if text else ()
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)
