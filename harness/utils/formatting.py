"""Formats values for tables and messages."""

import math
import re

_UNPRINTABLE = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"


def escape_control_characters(text: str) -> str:
    return text if text.isprintable() else re.sub(_UNPRINTABLE, " ", text)


def format_eps(eps: float) -> str:
    """Format `eps` as a fraction such as "8/255", unless it is a short decimal such as "0.03"."""
    levels = round(eps * 255, 2)
    is_short = math.isclose(eps, float(f"{eps:.4g}"), rel_tol=1e-9)
    return f"{levels:g}/255" if not is_short and math.isclose(levels / 255, eps) else f"{eps:g}"
