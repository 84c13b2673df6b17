"""Sends commands to whichever nodes hold their keys, from one thread."""

import time
from collections.abc import Sequence
from typing import Any

import redis
from redis.connection import ConnectionInterface, parse_url

from headrace.streams.errors import ErrorLog
from headrace.streams.exchange import TIMEOUT_S, Command, Exchange, Request, needs_new_connection
from headrace.streams.topology import Layout, Node, Topology


class BlockingRedisClient:
    def __init__(self, url: str) -> None:
        self.errors = ErrorLog()
        self.topology = Topology(url, self.errors.note)
        self._connections: dict[Node, ConnectionInterface] = {}

    def layout(self, anew: bool = False) -> Layout:
        layout = self.topology.layout()
        if layout is None or (anew and not self.topology.is_fixed):
            return self.topology.discover().result()
        return layout

    def execute(self, commands: Sequence[Command]) -> list[Any]:
        """One round trip. Gives a RedisError in place of each reply that failed."""
        exchange = Exchange(commands)
        while exchange.pending:
            if exchange.pause_s:
                time.sleep(exchange.pause_s)
            try:
                requests = exchange.requests(self.layout(exchange.doubts_layout))
            except redis.RedisError as error:
                exchange.give_up(error)
                break
            failures = [self._send(request) for request in requests]  # so that the nodes work at once
            for request, failure in zip(requests, failures, strict=True):
                replies = [failure] * len(request.indices) if failure else self._receive(request)
                exchange.take(request, replies)
        if loss := exchange.outlived():
            self.errors.note(loss)
        return exchange.replies

    def _send(self, request: Request) -> redis.RedisError | None:
        if request.node not in self._connections:
            timeouts = {"socket_timeout": TIMEOUT_S, "socket_connect_timeout": TIMEOUT_S}
            options = timeouts | parse_url(self.topology.url_of(request.node)) | {"protocol": 2}
            self._connections[request.node] = redis.ConnectionPool(**options).make_connection()
        try:
            self._connections[request.node].send_packed_command([request.packed], check_health=False)
        except redis.RedisError as error:
            self._connections[request.node].disconnect()
            return error
        return None

    def _receive(self, request: Request) -> list[Any]:
        connection, replies = self._connections[request.node], []
        for _ in request.indices:
            try:
                replies.append(connection.read_response())
            except redis.ResponseError as error:
                replies.append(error)
            except redis.RedisError as error:
                connection.disconnect()
                return replies + [error] * (len(request.indices) - len(replies))
        if any(map(needs_new_connection, replies)):
            connection.disconnect()
        return replies
