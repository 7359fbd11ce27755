"""The JSON Schema features that each grammar engine enforces.

All engines support `type`, `enum`, `anyOf`, `$ref`, `properties`, `required`, `items`, `pattern`
and length bounds, provided that a subschema does not combine different kinds of constraint.
"""

from dataclasses import dataclass
from typing import Literal

from dragoman.grammar.json_schema.normal_form import UNLIMITED


@dataclass(frozen=True, eq=False, kw_only=True)
class SchemaCapabilities:
    """The subset of JSON Schema that one grammar engine enforces."""

    requires_object_root: bool = False
    """The root must be an object with `properties`."""
    numeric_bounds: Literal["none", "integers", "numbers"] = "numbers"
    """The types on which `minimum` and `maximum` are enforced."""
    max_repeat_count: int = UNLIMITED
    """The largest supported length bound, or repetition count in a pattern."""
    pattern_dialect: Literal["standard", "unescaped", "gbnf"] = "standard"
    """How the engine interprets `pattern`.

    `unescaped`: it may match either the JSON text or the decoded string, so the pattern must not
    allow characters that need escaping.
    `gbnf`: it translates the pattern, character by character, into GBNF for the JSON text.
    """
    formats: frozenset[str] = frozenset()
    """The formats that the engine enforces. Any other format is converted to a pattern."""
    best_effort_features: frozenset[str] = frozenset()
    """Keywords and formats that the engine accepts, but enforces partly or in some versions."""
    supports_prefix_items: bool = True
    additional_properties: Literal["never", "without_properties", "always"] = "always"
    """When `additionalProperties` may be other than false."""
    supports_optional_properties: bool = True
    uses_descriptions: bool = False
    """The backend includes `description` annotations in the prompt."""


_COMMON_FORMATS = frozenset(
    {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
)
_COMMON_FEATURES = _COMMON_FORMATS | {
    "uri",
    "uri-reference",
    "multipleOf",
    "minProperties",
    "maxProperties",
}

LLAMACPP = SchemaCapabilities(
    numeric_bounds="integers", max_repeat_count=1000, pattern_dialect="gbnf"
)
XGRAMMAR = SchemaCapabilities(
    pattern_dialect="unescaped", best_effort_features=_COMMON_FEATURES | {"propertyNames"}
)
OUTLINES = SchemaCapabilities(
    requires_object_root=True,
    numeric_bounds="none",
    pattern_dialect="unescaped",
    additional_properties="without_properties",
)
COMMON = SchemaCapabilities(
    requires_object_root=True,
    best_effort_features=_COMMON_FEATURES,
    supports_prefix_items=False,
    uses_descriptions=True,
)
OPENAI_STRICT = SchemaCapabilities(
    requires_object_root=True,
    formats=_COMMON_FORMATS,
    best_effort_features=frozenset({"multipleOf"}),
    supports_prefix_items=False,
    additional_properties="never",
    supports_optional_properties=False,
    uses_descriptions=True,
)
