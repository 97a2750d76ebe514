"""A server with a thread for each connection. A request for /slow computes for a while."""

import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def price_every_basket():
    end = time.monotonic() + 0.6
    while time.monotonic() < end:
        pass


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/slow":
            price_every_basket()
        self.close_connection = False
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Shop).serve_forever()
