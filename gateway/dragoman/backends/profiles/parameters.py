"""Parameter mappings and value encoders that several profiles share."""

from collections.abc import Callable, Mapping, Sequence

from dragoman.backends.adapters.endpoint import ParameterMapping, UnsupportedValue

PROCESSED_LOGPROBS_NOTE = "are computed after penalties and temperature"

CHAT_LOGPROBS = ParameterMapping("top_logprobs", extra_fields={"logprobs": True})
RESPONSE_FORMAT = ParameterMapping(
    "response_format.json_schema.schema",
    extra_fields={
        "response_format.type": "json_schema",
        "response_format.json_schema.name": "reply",
        "response_format.json_schema.strict": True,
    },
)


def map_same_name(*names: str) -> dict[str, ParameterMapping]:
    """Map parameters to fields of the same name, which are omitted when neutral."""
    return {name: ParameterMapping(name) for name in names}


def map_with_neutral(prefix: str = "", **neutral_values: object) -> dict[str, ParameterMapping]:
    """Map parameters to the fields `prefix + name`, which get the given value when neutral."""
    return {name: ParameterMapping(prefix + name, value) for name, value in neutral_values.items()}


CHAT_TEMPLATE_PARAMETERS = {
    **map_same_name("add_generation_prompt", "continue_final_message"),
    "template_options": ParameterMapping("chat_template_kwargs"),
}


def require_range(minimum: float, maximum: float) -> Callable[[float], float]:
    def check_range(value: float) -> float:
        if not minimum <= value <= maximum:
            raise UnsupportedValue(f"must be between {minimum:g} and {maximum:g}, got {value:g},")
        return value

    return check_range


def require_max_length(max_length: int) -> Callable[[Sequence[str]], Sequence[str]]:
    def check_length(items: Sequence[str]) -> Sequence[str]:
        require_range(0, max_length)(len(items))
        return items

    return check_length


def map_enum(wire_values: Mapping[str, object]) -> Callable[[str], object]:
    """Return an encoder that looks a value up in `wire_values`, and rejects any other."""

    def encode_value(value: str) -> object:
        if value not in wire_values:
            raise UnsupportedValue(f"cannot be {value!r}")
        return wire_values[value]

    return encode_value


def clamp_positive(probability: float) -> float:
    """Replace 0, which many servers reject, with a tiny value. Both keep exactly one token."""
    return max(probability, 1e-9)


def wrap_seed(modulus: int) -> Callable[[int], int]:
    return lambda seed: seed % modulus
