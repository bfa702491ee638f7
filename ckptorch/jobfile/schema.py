"""The job file's JSON Schema, for editors.

Renew the shipped copy with `python -m ckptorch.jobfile.schema > ckptorch/spec/job.schema.json`.
"""

import json
from typing import Any

from ckptorch.jobfile.keys import job_keys


def json_schema() -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for name, key in job_keys().items():
        schema = {"description": key.description, **json.loads(json.dumps(key.kind.schema))}
        if name != "command":
            schema["type"].append("null")
            if "enum" in schema:
                schema["enum"].append(None)
        properties[name] = schema
        section, dot, field = name.partition(".")
        if dot:
            empty = {"type": ["object", "null"], "additionalProperties": False, "properties": {}}
            properties.setdefault(section, empty)["properties"][field] = properties.pop(name)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "ckptorch job file",
        "type": "object",
        "required": ["command"],
        "additionalProperties": False,
        "properties": properties,
    }


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=2))
