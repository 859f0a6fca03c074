"""An OpenAI-style server on loopback whose tokens come at set times, for testing load clients."""

import asyncio
import json
import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

MODELS = {"data": [{"id": "lora", "parent": "mock"}, {"id": "mock", "parent": None}]}


@dataclass
class Mock:
    """A request's `model` may name a way to fail: busy, cut, dropped, short, silent or tell."""

    first_token_seconds: float = 0
    token_seconds: float = 0
    # No stream gets a token before this many are open.
    together: int = 1
    url: str = ""
    # The path, headers and body of each completion request.
    requests: list[tuple[str, dict[str, str], dict]] = field(default_factory=list)
    _gathered: asyncio.Event = field(default_factory=asyncio.Event)

    async def talk(self, reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {k.lower(): v for k, v in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                if not body:
                    reply(writer, 200, MODELS)
                    continue
                self.requests.append((first.split()[1], headers, json.loads(body)))
                await self._answer(reader, writer, self.requests[-1][2])
        writer.close()

    async def _answer(self, reader, writer, body):
        model = body["model"]
        if model == "busy":
            return reply(writer, 429, {"error": {"message": "<b>too</b> busy\x1b[2J"}})
        if model == "tell":
            return reply(writer, 401, {"error": f"wrong: {self.requests[-1][1]['authorization']}"})
        if model == "silent":
            return await reader.read()
        clock = asyncio.get_running_loop().time
        began = clock()
        writer.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n"
        )

        def send(data):
            text = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()
            writer.write(b"%x\r\n%s\r\n" % (len(text), text))

        if "messages" in body:
            send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        if len(self.requests) >= self.together:
            self._gathered.set()
        await self._gathered.wait()
        count = body["max_tokens"] - (model == "short")
        for token in range(count):
            due = began + self.first_token_seconds + token * self.token_seconds
            await asyncio.sleep(due - clock())
            if model == "dropped":
                raise ConnectionError
            choice = {"delta": {"content": " a"}} if "messages" in body else {"text": " a"}
            last = token == count - 1 and model != "cut"
            send({"choices": [choice | {"finish_reason": "length" if last else None}]})
        prompt_tokens = len(body.get("prompt", ""))
        send({"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": count}})
        send("[DONE]")
        writer.write(b"0\r\n\r\n")


def reply(writer, status, document):
    body = json.dumps(document).encode()
    writer.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))


@contextmanager
def mock_openai(**settings) -> Iterator[Mock]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    mock, stop = Mock(**settings), asyncio.Event()
    with asyncio.Runner() as runner:
        server = runner.run(asyncio.start_server(mock.talk, "127.0.0.1", 0, backlog=4096))
        mock.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_until_complete, args=[stop.wait()])
        thread.start()
        try:
            yield mock
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            server.close()
