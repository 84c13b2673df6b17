import socket

import pytest

from headrace.api.listener import bind
from headrace.protocol.errors import StartupError
from headrace.settings import Settings


def test_a_reserved_port_goes_to_the_gateway_and_to_no_socket_that_asks_for_any():
    with bind(Settings(port=0), listen=False) as reserved:
        settings = Settings(port=reserved.getsockname()[1])
        for _ in range(30_000):
            with socket.create_server(("127.0.0.1", 0)) as other:
                assert other.getsockname()[1] != settings.port
        with bind(settings), pytest.raises(StartupError, match="already in use"):
            bind(settings, listen=False)
