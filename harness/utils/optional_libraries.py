"""Support for plugins that use an optional library or the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.errors import BadInput

_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000


@contextmanager
def require_extra(name: str, further_step: str = "") -> Iterator[None]:
    """Turn a failed import in the block into `BadInput`, which names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BadInput(
            f"{error.name} is not installed; in the clone of robustness-harness, run: "
            f'pip install ".[{name}]"{further_step}'
        ) from error


def clamp_hub_timeouts() -> None:
    """Limit the hub's timeouts to the 24 days that poll() accepts.

    Setups behind a mirror use larger values to mean "no timeout". With those, the hub's HTTP client
    raises OverflowError while it connects.
    """
    from huggingface_hub import constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))
