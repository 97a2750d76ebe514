"""A threaded server. /slow computes for a while, and /hog starts a thread that does."""

import sys
import threading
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
        if self.path == "/hog":
            threading.Thread(target=price_every_basket).start()
        self.close_connection = False
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Shop).serve_forever()
