"""Who may use the server, and where it listens."""

import errno
import ipaddress
import secrets
import socket
from collections.abc import Mapping
from dataclasses import dataclass

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_BACKLOG = 1024


@dataclass(frozen=True)
class Access:
    host: str  # as in a URL
    port: int
    is_loopback: bool
    key: str | None

    @property
    def url(self) -> str:
        return (
            f"http://{socket.gethostname() if self.host in ('0.0.0.0', '[::]') else self.host}:{self.port}/v1"
        )

    def objection(self, headers: Mapping[str, str]) -> tuple[int, str, str] | None:
        """A status, a code and a message, unless the request may go on."""
        host = headers.get("host", "").lower()
        # A web page can make its own name point at this machine. Its requests then still carry that name.
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if self.is_loopback and name not in (*_LOOPBACK_NAMES, self.host.lower()):
            return 403, "foreign_host", "The Host header names another machine. Use localhost, or --host."
        # A browser says which page sent a request. We serve no pages.
        if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
            return 403, "foreign_origin", "Web pages may not use this server."
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), self.key.encode())
        ):
            return 401, "invalid_api_key", "Send the server's key, as: Authorization: Bearer KEY"
        return None


def listen(host: str, port: int, key: str | None) -> tuple[socket.socket, Access]:
    """Beyond this machine a key is always needed, so one is made if there is none."""
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise ValueError("an API key needs at least one character, and only ASCII ones with no spaces")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise OSError(
                f"port {port} is in use. Stop what is using it, or choose another with --port"
            ) from None
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ValueError(f"cannot listen on {host!r}, port {port}: {cause}") from None
    address, port = listener.getsockname()[:2]
    is_loopback = ipaddress.ip_address(address).is_loopback
    shown = f"[{address}]" if family == socket.AF_INET6 else host or address
    return listener, Access(
        shown, port, is_loopback, key or (None if is_loopback else secrets.token_urlsafe(12))
    )
