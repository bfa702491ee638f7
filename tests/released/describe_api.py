"""Prints a module's public names and their signatures as JSON:  describe_api.py MODULE [NAME...]

Without names, it describes those that the module itself defines or lists in `__all__`.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import sys
import typing

import msgspec


def defined_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    names = []
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.Assign):
            names += [target.id for target in statement.targets]
        elif isinstance(statement, ast.ClassDef | ast.FunctionDef):
            names.append(statement.name)
    return [name for name in names if not name.startswith("_")]


def parameters(function):
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": None if each.default is each.empty else repr(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def describe_class(cls):
    members = {
        name: parameters(member) if inspect.isfunction(member) else None
        for name, member in inspect.getmembers(cls)
        if not name.startswith("_")
    }
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct)
    if is_record:
        members |= dict.fromkeys(inspect.signature(cls).parameters)
    is_protocol = getattr(cls, "_is_protocol", False)
    is_constructed = is_record or (inspect.isfunction(cls.__init__) and not is_protocol)
    is_error = issubclass(cls, Exception)
    return {
        "members": members,
        "parameters": parameters(cls) if is_constructed else [],
        "is_runtime_checkable": getattr(cls, "_is_runtime_protocol", False),
        "caught_as": [base.__name__ for base in cls.__mro__] if is_error else [],
        "exit_status": cls.exit_status if is_error else None,
    }


def describe(value):
    if typing.get_origin(value):
        is_literal = typing.get_origin(value) is typing.Literal
        return {"choices": typing.get_args(value) if is_literal else []}
    if inspect.isclass(value):
        return describe_class(value)
    if callable(value):
        return {"parameters": parameters(value)}
    return {"value": value}


if __name__ == "__main__":
    module = importlib.import_module(sys.argv[1])
    names = sys.argv[2:] or defined_names(module)
    print(json.dumps({name: describe(getattr(module, name)) for name in names}))
