"""Each line of input starts a collection, or threads with stacks of many kinds that each stay on one line."""

import asyncio
import gc
import sys
import threading
import time


class Größe:
    def __init__(self, depth):
        self.descend(depth)

    def descend(self, depth):
        if depth:
            return self.descend(depth - 1)
        return sorted([1], key=lambda _: time.sleep(1000))


def 价格():
    yield from (
        Größe(depth)
        for depth in [5]
    )  # fmt: skip


async def inner():
    time.sleep(1000)


async def outer():
    await inner()


def spin():
    while True: pass  # fmt: skip


def running():
    max([1, 2], key=lambda _: spin())


heap = [[number] for number in range(4_000_000 if "large" in sys.argv else 0)]
print("ready", flush=True)
for order in sys.stdin:
    if order == "threads\n":
        for target in [lambda: list(价格()), lambda: asyncio.run(outer()), running]:
            threading.Thread(target=target, daemon=True).start()
    else:
        gc.collect()
    print("done", flush=True)
