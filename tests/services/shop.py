"""A FastAPI service. Each path but / makes one kind of trouble."""

import gc
import re
import threading
import time

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse

app = FastAPI(default_response_class=PlainTextResponse)
LONG = 0.6


def spin():
    end = time.monotonic() + LONG
    while time.monotonic() < end:
        pass


def rebuild_search_index():
    # A regular expression keeps the GIL for as long as it matches.
    time.sleep(0.02)
    re.match("(a+)+$", "a" * 24 + "b")


@app.get("/")
async def look_up_price():
    return "ok"


@app.get("/compute")
async def price_every_basket():
    spin()
    return "ok"


@app.get("/sleep")
async def read_config():
    time.sleep(LONG)
    return "ok"


@app.get("/gil")
async def start_indexing():
    threading.Thread(target=rebuild_search_index).start()
    return "ok"


@app.get("/gc")
async def collect():
    for _ in range(3):
        gc.collect()
    return "ok"


CATALOGUE = [{"tags": [number]} for number in range(1_000_000)]
