"""Usage: schema.py SCHEMA DEFINITION. Holds each JSON value on standard input to one definition of the schema.

The published schema lets later releases add fields. Here a field that it doesn't describe is an error.
"""

import json
import sys
from pathlib import Path

from jsonschema import Draft202012Validator


def closed(node):
    return {"additionalProperties": False, **node} if node.get("type") == "object" and "properties" in node else node


schema = json.loads(Path(sys.argv[1]).read_text(), object_hook=closed)
Draft202012Validator.check_schema(schema)
validator = Draft202012Validator({**schema, "$ref": f"#/$defs/{sys.argv[2]}"})
values = [json.loads(line) for line in sys.stdin]
faults = {f"{error.json_path}: {error.message[:300]}" for value in values for error in validator.iter_errors(value)}
sys.exit("\n".join(sorted(faults)) or (None if values else "there is no JSON"))
