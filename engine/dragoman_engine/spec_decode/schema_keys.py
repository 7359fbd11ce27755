"""Proposes a JSON object's next key from its schema, where the grammar allows several."""

import json
import re
from typing import Any

from dragoman.contract.grammar_spec import GrammarSpec, JsonSchemaNode
from dragoman.grammar.ir import walk_spec
from dragoman_engine.spec_decode.prompt_lookup import Proposal

MAX_KEYS = 2000
MAX_KEY_BYTES = 64

_OPEN_KEY = re.compile(rb'[{,]\s*("[^"]*)\Z')
_LAST_KEY = re.compile(rb'(?s:.*)("[^"]*":)')


def collect_schema_keys(grammar: GrammarSpec) -> bytes:
    """Return the property names of all schemas in `grammar`, depth first, as `"a":"b":`."""
    keys: list[str] = []
    for root in [node.schema for node in walk_spec(grammar) if isinstance(node, JsonSchemaNode)]:
        stack: list[Any] = [root]
        # A definition is removed when it is first referenced, so recursive schemas terminate.
        definitions = {
            f"#/{keyword}/{name}": schema
            for keyword in ("$defs", "definitions")
            if isinstance(root, dict) and isinstance(root.get(keyword), dict)
            for name, schema in root[keyword].items()
        }
        while stack and len(keys) < MAX_KEYS:
            match stack.pop():
                case (str(key), schema):
                    keys.append(json.dumps(key, ensure_ascii=False) + ":")
                    stack.append(schema)
                case list(schemas):
                    stack += reversed(schemas)
                case dict(schema):
                    stack += map(schema.get, ("items", "anyOf", "oneOf", "allOf"))
                    stack.append(definitions.pop(str(schema.get("$ref")), None))
                    if isinstance(properties := schema.get("properties"), dict):
                        stack += reversed(properties.items())
    return "".join(keys).encode()


def propose_next_key(schema_keys: bytes, output: bytes) -> Proposal | None:
    """If `output` ends inside a key, propose the rest of that key.

    The proposal is the first match in `schema_keys` after the last complete key of `output`.
    """
    if not schema_keys:
        return None
    if not (open_key := _OPEN_KEY.search(output, max(len(output) - MAX_KEY_BYTES, 0))):
        return None
    key_prefix = open_key[1]  # Includes the opening quote.
    last_key = _LAST_KEY.match(output, max(output.rfind(b'":') - MAX_KEY_BYTES, 0))
    last_key_offset = schema_keys.find(last_key[1]) if last_key else -1
    search_start = last_key_offset + len(last_key[1]) if last_key and last_key_offset >= 0 else 0
    key_start = schema_keys.find(key_prefix, search_start)
    if key_start < 0:
        return None
    key_end = schema_keys.find(b'":', key_start + 1) + 2
    key_suffix = schema_keys[key_start + len(key_prefix) : key_end]
    if len(key_prefix) > 1:
        return "partial key", key_suffix
    return "key after unknown key" if last_key and last_key_offset < 0 else "key", key_suffix
