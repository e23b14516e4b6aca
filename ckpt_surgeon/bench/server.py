"""A client for an OpenAI-compatible server that times streamed replies and reads vLLM's counters."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from ckpt_surgeon.errors import SurgeonError

_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")
# A counter in Prometheus's text format: its name, its labels and its value.
_COUNTER_LINE = re.compile(r"^vllm:(\w+)_total(\{.*\})? +(\d+(?:\.\d*)?(?:e[+-]?\d+)?)(?!\S)", re.MULTILINE)


class Rejected(SurgeonError):
    """The server answered that the request is malformed."""


@dataclass(frozen=True)
class Reply:
    """One streamed completion. Times are clock readings in seconds; token counts are the server's."""

    sent_at: float
    first_chunk_at: float
    last_chunk_at: float
    tokens: int
    tokens_in_first_chunk: int
    prompt_tokens: int
    cached_tokens: int
    reasoned: bool


class _Chunk(NamedTuple):
    """An event that carried at least one token."""

    arrived_at: float
    characters: int
    tokens_so_far: int  # 0 if the server sends no running count


def read_reply(sent_at: float, lines: Iterable[tuple[float, bytes]]) -> Reply:
    """Summarize a stream of server-sent events. Each line comes with its time of arrival."""
    chunks: list[_Chunk] = []
    usage: dict[str, Any] = {}
    finished = reasoned = False
    for now, line in lines:
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:")
        if data.strip() == b"[DONE]":
            finished = True
            break
        event = json.loads(data)
        if event.get("error"):
            raise SurgeonError(f"The server failed in the middle of a reply: {_error_message(data)}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            characters = sum(len(delta.get(field) or "") for field in _TEXT_FIELDS)
            reasoned |= characters > len(delta.get("content") or "")
            finished |= bool(choice.get("finish_reason"))
            tokens_so_far = int(usage.get("completion_tokens") or 0)
            # Special tokens have no text, and show only in a running count.
            count_grew = 0 < chunks[-1].tokens_so_far < tokens_so_far if chunks else tokens_so_far != 0
            if characters or count_grew:
                chunks.append(_Chunk(now, characters, tokens_so_far))
    if not finished:
        raise SurgeonError("The reply was cut off, or was not streamed. See the server's log.")
    if not chunks:
        raise SurgeonError("The server sent an empty reply. Check the model's chat template.")
    if not usage.get("completion_tokens"):
        raise SurgeonError(
            "The server reports no token counts (stream_options.include_usage). Counting its chunks would be wrong, "
            "since one chunk can hold several tokens."
        )
    tokens = int(usage["completion_tokens"])
    return Reply(
        sent_at=sent_at,
        first_chunk_at=chunks[0].arrived_at,
        last_chunk_at=chunks[-1].arrived_at,
        tokens=tokens,
        tokens_in_first_chunk=_tokens_in_first_chunk(chunks, tokens),
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        reasoned=reasoned,
    )


def _tokens_in_first_chunk(chunks: list[_Chunk], total_tokens: int) -> int:
    """The server's running count, or without one an estimate from the chunk's share of the text."""
    if chunks[0].tokens_so_far:
        return chunks[0].tokens_so_far
    total_characters = sum(chunk.characters for chunk in chunks)
    return max(1, round(total_tokens * chunks[0].characters / total_characters))


def _error_message(body: bytes) -> str:
    """The message in an OpenAI-style error, or else the whole body."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace").strip()


class Server:
    """A direct connection to one address. A proxy would distort the times, and a redirect could leak the key."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600) -> None:
        try:
            address = urlsplit(url if "://" in url else f"http://{url}")
            if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
                raise ValueError
        except ValueError:
            raise SurgeonError("The URL is not valid. Expected one like http://localhost:8000.") from None
        if "@" in address.netloc or address.query:
            raise SurgeonError("The URL cannot hold credentials or a query. Give a key with `api_key`.")
        self._key = (api_key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SurgeonError("The API key has characters that an HTTP header cannot carry.")
        self._address, self._timeout = address, timeout
        # Users also give the URL of an endpoint, such as /v1/models. What precedes /v1 is the root of all endpoints.
        self._root = quote(re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", address.path), safe="/%")
        self.url = f"{address.scheme}://{address.netloc}{self._root}"

    def models(self) -> dict[str, dict[str, Any]]:
        """The server's description of each model, by name."""
        with self._request("/v1/models") as response:
            return {str(card["id"]): card for card in json.load(response)["data"]}

    def complete(self, body: dict[str, Any]) -> Reply:
        payload = json.dumps(body).encode()
        sent_at = perf_counter()
        with self._request("/v1/chat/completions", payload) as response:
            return read_reply(sent_at, ((perf_counter(), line) for line in response))

    def counters(self, model: str) -> Counter[str]:
        """vLLM's counters by name, summed over its engines. The result is empty for any other server.

        A counter for draft position N has '@N' after its name.
        """
        try:
            with self._request("/metrics") as response:
                lines = _COUNTER_LINE.findall(response.read().decode(errors="replace"))
        except SurgeonError:
            return Counter()
        of_model = [(name, labels, value) for name, labels, value in lines if f'model_name="{model}"' in labels]
        totals: Counter[str] = Counter()
        # An alias or an adapter has no lines of its own, since it is counted under the base model's name.
        for name, labels, value in of_model or lines:
            position = re.search(r'\bposition="(\d+)"', labels)
            totals[f"{name}@{position[1]}" if position else name] += round(float(value))
        return totals

    @contextmanager
    def _request(self, path: str, payload: bytes | None = None) -> Iterator[HTTPResponse]:
        """Yield a successful response. Any failure, also while the caller reads it, becomes a SurgeonError."""
        where = self.url + path
        connection_class = HTTPSConnection if self._address.scheme == "https" else HTTPConnection
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        try:
            with closing(connection_class(self._address.netloc, timeout=self._timeout)) as connection:
                connection.request("POST" if payload else "GET", self._root + path, payload, headers)
                with connection.getresponse() as response:
                    if response.status in (401, 403):
                        raise SurgeonError(f"{where} answered {response.status}. Give a valid key with `api_key`.")
                    if response.status != 200:
                        detail = response.getheader("Location") or _error_message(response.read(1 << 16))
                        error_class = Rejected if response.status in (400, 422) else SurgeonError
                        raise error_class(f"{where} answered {response.status}: {detail or response.reason}")
                    yield response
        except SurgeonError as error:
            raise type(error)(self._redacted(error)) from None
        except TimeoutError:
            raise SurgeonError(f"{where} was silent for {self._timeout:g} s. Raise `timeout` to wait longer.") from None
        except (OSError, HTTPException) as error:
            raise SurgeonError(f"No answer from {where}: {self._redacted(error)}. Is the server up?") from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            raise SurgeonError(f"{where} does not answer as an OpenAI-compatible server does.") from None

    def _redacted(self, error: Exception) -> str:
        """The error's text without the key, and cut short: some servers repeat the key, and some send a whole page."""
        return (str(error).replace(self._key, "***") if self._key else str(error))[:500]
