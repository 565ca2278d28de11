"""Format standard JSON, which has neither NaN nor infinity."""

import json
from typing import Any


def format_json(value: Any, indent: int | None = None) -> str:
    """NaN becomes null, and infinity becomes a string."""
    value = json.loads(json.dumps(value), parse_constant=lambda s: None if s == "NaN" else s)
    return json.dumps(value, indent=indent) + "\n"
