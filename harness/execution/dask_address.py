"""Validate the address of an external Dask scheduler before any connection is made.

A client unpickles what the scheduler sends, so the scheduler must be local or authenticated.
"""

import socket
from ipaddress import ip_address

from distributed import Security
from distributed.comm import parse_address, parse_host_port
from distributed.comm.registry import get_backend

from harness.errors import BadInput

_TLS_SCHEMES = ("tls", "wss")
_TLS_SETTINGS = "distributed.comm.tls.ca-file and distributed.comm.tls.client.cert"


def validate_scheduler_address(address: str) -> None:
    """Raise `BadInput` unless `address` is in this process, on loopback, or uses mutual TLS."""
    scheme, location = parse_address(address)  # applies distributed.comm.default-scheme
    if scheme == "inproc":
        return
    try:
        get_backend(scheme)
        host, _ = parse_host_port(location)
    except ValueError as error:
        raise BadInput(f"scheduler address '{address}' is invalid: {error}") from error
    if scheme in _TLS_SCHEMES:
        _validate_certificates(address)
    elif not _is_loopback(host):
        raise BadInput(
            f"scheduler address '{address}' is neither loopback nor TLS, so the peer could run "
            f"code on this machine; use 127.0.0.1:PORT, or tls://HOST:PORT with Dask's settings "
            f"{_TLS_SETTINGS}"
        )


def _validate_certificates(address: str) -> None:
    try:
        ssl_context = Security().get_connection_args("client")["ssl_context"]
    except OSError as error:
        raise BadInput(f"cannot load the files in Dask's {_TLS_SETTINGS}: {error}") from error
    if ssl_context is None:
        raise BadInput(f"scheduler address '{address}' requires Dask's settings {_TLS_SETTINGS}")


def _is_loopback(host: str) -> bool:
    """Use no DNS: a name could resolve to another address when the client connects."""
    if host.lower() == "localhost":
        return True
    try:
        endpoints = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)
    except (OSError, ValueError):
        return False
    return all(ip_address(socket_address[0]).is_loopback for *_, socket_address in endpoints)
