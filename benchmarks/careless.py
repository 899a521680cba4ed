"""Crowds of clients that send much, read nothing or hang up, while one person chats."""

import asyncio
import contextlib
import json
import socket
import time
from collections.abc import Awaitable, Callable

from benchmarks.client import events, post, request_bytes

_CHAT = "/v1/chat/completions"
_HI = {"messages": [{"role": "user", "content": "Hi"}]}
_ENDLESS = _HI | {"stream": True, "ignore_eos": True}


async def _status(url: str, path: str, body: dict) -> int:
    try:
        async with post(url, path, body) as (status, reader):
            await reader.read()
    except (ConnectionError, asyncio.IncompleteReadError):  # refused before all of it was sent
        return 429
    return status


@contextlib.asynccontextmanager
async def _unread(url: str, bodies: list[dict]):
    """Clients that send their bodies, read nothing, and hang up at the end."""
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        for body in bodies:
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.setblocking(False)
            with contextlib.suppress(ConnectionError):
                await loop.sock_connect(client, ("127.0.0.1", int(url.rsplit(":", 1)[1])))
                await loop.sock_sendall(client, request_bytes(_CHAT, body))
        yield


async def _counting(url: str) -> list[int]:
    body = {"messages": [{"role": "user", "content": "Some words, and more. " * 45_000}]}
    return await asyncio.gather(
        *(_status(url, "/v1/messages/count_tokens", body) for _ in range(16))
    )


async def _large_bodies(url: str) -> list[int]:
    large = _ENDLESS | {"user": "x" * 1_100_000, "max_tokens": 100}
    async with _unread(url, [large] * 4):
        for _ in range(26):
            async with _unread(url, [large] * 20):
                pass
        return [await _status(url, _CHAT, large | {"max_tokens": 1})]


async def _unread_logprobs(url: str) -> list[int]:
    async with _unread(url, [_ENDLESS | {"logprobs": True, "top_logprobs": 20, "n": 2}] * 2):
        await asyncio.sleep(3)
    return []


async def _schemas(url: str) -> list[int]:
    def body(number: int) -> dict:
        fields = {f"field_{number}_{n}": {"type": "string", "maxLength": 9} for n in range(1200)}
        schema = json.dumps({"properties": fields, "required": list(fields)[:3]})
        return _HI | {"max_tokens": 5, "grammar": {"type": "json", "value": schema}}

    async with _unread(url, list(map(body, range(100)))):
        await asyncio.sleep(1)
    return await asyncio.gather(*(_status(url, _CHAT, body(100)) for _ in range(60)))


async def _slow_grammar(url: str) -> list[int]:
    grammar = {"type": "lark", "value": 'start: a{30} "!"\na: /[a-z ]/+'}
    async with _unread(url, [_HI | {"n": 64, "max_tokens": 64, "grammar": grammar}]):
        await asyncio.sleep(4)
    return []


CROWDS: dict[str, Callable[[str], Awaitable[list[int]]]] = {
    "16 counts of a million characters": _counting,
    "4 unread large bodies, and 520 hang-ups": _large_bodies,
    "2 unread streams with alternatives": _unread_logprobs,
    "100 abandoned schemas, and 60 copies of one": _schemas,
    "64 replies under a slow grammar": _slow_grammar,
}


async def beside(url: str, name: str) -> tuple[set[int], float]:
    """Return every status, and the longest that a small chat waited for its first token."""
    crowd = asyncio.ensure_future(CROWDS[name](url))
    statuses, longest = set(), 0.0
    while not crowd.done():
        began = time.perf_counter()
        async with post(url, _CHAT, _HI | {"stream": True}) as (status, reader):
            await anext(events(reader), None)
        statuses.add(status)
        longest = max(longest, time.perf_counter() - began)
        await asyncio.sleep(0.1)
    return statuses | set(await crowd), longest
