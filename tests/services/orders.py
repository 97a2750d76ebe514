"""A WSGI service that sends one statement for each request to the PostgreSQL at $DATABASE, on a connection for each thread.

/KIND/MILLISECONDS/ID makes trouble of that kind for that long. The id goes into the statement, so that a test knows the truth.
"""

import os
import socket
import struct
import threading
import time

own = threading.local()


def connect():
    host, port = os.environ["DATABASE"].split(":")
    connection = socket.create_connection((host, int(port)))
    startup = struct.pack("!I", 3 << 16) + b"user\0test\0database\0postgres\0\0"
    connection.sendall(struct.pack("!I", len(startup) + 4) + startup)
    await_ready(connection)
    return connection


def await_ready(connection):
    received = b""
    while received[-6:-1] != b"Z\0\0\0\5":
        received += connection.recv(4096)


def execute(connection, statement):
    text = statement.encode() + b"\0"
    connection.sendall(b"Q" + struct.pack("!I", len(text) + 4) + text)
    await_ready(connection)


def price_every_basket(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sum(range(1000))


def app(environment, respond):
    _, kind, milliseconds, request = environment["PATH_INFO"].split("/")
    seconds = int(milliseconds) / 1000
    if kind == "compute":
        price_every_basket(seconds)
    statements = {"sleep": f"select pg_sleep({seconds})", "update": "update stock set count = 1"}
    own.connection = getattr(own, "connection", None) or connect()
    execute(own.connection, f"{statements.get(kind, 'select 1')} /* {request} */")
    respond("200 OK", [("Content-Length", "2")])
    return [b"ok"]
