"""An HTTP/1.1 client that can be slow, deaf or rude."""

import asyncio
import socket
import ssl
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

PIECE = 64 << 10


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)
    chunked: bool = False
    tokens: int = 0
    """The length of a whole answer."""

    def head(self) -> bytes:
        framing = {"transfer-encoding": "chunked"} if self.chunked else {"content-length": str(len(self.body))}
        headers = {"host": "localhost", "content-type": "application/json"} | framing | self.headers
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST {self.path} HTTP/1.1\r\n{lines}\r\n".encode()

    def pieces(self, size: int) -> Iterator[bytes]:
        for start in range(0, len(self.body), size):
            piece = self.body[start : start + size]
            yield b"%x\r\n%b\r\n" % (len(piece), piece) if self.chunked else piece
        if self.chunked:
            yield b"0\r\n\r\n"


@dataclass
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes = b""


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    @classmethod
    async def open(cls, url: str, tls: ssl.SSLContext | None = None, window: int = 0) -> Self:
        """`window` bounds what the kernel takes in for a caller that does not read."""
        host, port = url.split("//")[1].split(":")
        plain = socket.socket()
        try:
            plain.setblocking(False)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if window:
                plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
                # With loopback's large segments, the sender's kernel would take megabytes.
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
            await asyncio.get_running_loop().sock_connect(plain, (host, int(port)))
        except BaseException:
            plain.close()
            raise
        return cls(*await asyncio.open_connection(sock=plain, ssl=tls, server_hostname=host if tls else None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.writer.transport.abort()

    def reset_on_close(self) -> None:
        self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def send(self, request: Request, piece: int = PIECE, pause: float = 0) -> None:
        """A connection that breaks shows in what is received."""
        with suppress(OSError):
            self.writer.write(request.head())
            for data in request.pieces(piece):
                self.writer.write(data)
                await self.writer.drain()
                await asyncio.sleep(pause)

    async def receive_head(self) -> Reply:
        first, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        fields = (line.partition(":") for line in lines)
        return Reply(int(first.split()[1]), {name.lower(): value.strip() for name, _, value in fields})

    async def receive_body(self, reply: Reply) -> Reply:
        if "content-length" in reply.headers:
            reply.body = await self.reader.readexactly(int(reply.headers["content-length"]))
            return reply
        chunks = []
        while size := int(await self.reader.readuntil(b"\r\n"), 16):
            chunks.append((await self.reader.readexactly(size + 2))[:-2])
        await self.reader.readexactly(2)
        reply.body = b"".join(chunks)
        return reply

    async def exchange(self, request: Request, piece: int = PIECE, pause: float = 0) -> Reply:
        """Stops sending once it is answered."""
        sending = asyncio.create_task(self.send(request, piece, pause))
        try:
            reply = await self.receive_head()
        finally:
            sending.cancel()
        return await self.receive_body(reply)
