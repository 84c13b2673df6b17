"""The gateway's own listening socket."""

import ipaddress
import os
import socket

from headrace.protocol.errors import StartupError
from headrace.settings import Settings


def bind(settings: Settings, listen: bool = True) -> socket.socket:
    """A socket that does not listen reserves the port: Linux gives it to nobody who asks for just any."""
    host, port = settings.host, settings.port
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise StartupError(f"Cannot listen on {host!r}: there is no such host.") from None
    if not (
        ipaddress.ip_address(address[0]).is_loopback or settings.all_keys or settings.allow_unauthenticated
    ):
        raise StartupError(f"Listening on {host} needs --api-key, or else --allow-unauthenticated.")
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        if listen:
            listener.listen(2048)
    except OSError as error:
        listener.close()
        cause = os.strerror(error.errno or 0)
        raise StartupError(
            f"Cannot listen on {host} port {port}: {cause}. Change --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
