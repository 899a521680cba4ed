"""An HTTP client for loopback that is light enough to share two cores with the server it loads."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


def request_bytes(path: str, body: object) -> bytes:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


@asynccontextmanager
async def post(
    url: str, path: str, body: object
) -> AsyncIterator[tuple[int, asyncio.StreamReader]]:
    """The status, and the rest of the reply. Leaving hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rsplit(":", 1)[1]))
    writer.write(request_bytes(path, body))
    try:
        yield int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader
    finally:
        writer.close()


async def events(reader: asyncio.StreamReader) -> AsyncIterator[dict]:
    async for line in reader:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data: "):
            yield json.loads(line[6:])
