"""A client for an OpenAI-compatible server that times streamed replies and reads vLLM's counters."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from time import perf_counter
from typing import Any
from urllib.parse import quote, urlsplit

from ckpt_surgeon.errors import SurgeonError

_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")
_SAMPLE = re.compile(r"^vllm:(\w+)_total(\{.*\})? +(\d+(?:\.\d*)?(?:e[+-]?\d+)?)(?!\S)", re.MULTILINE)


class Rejected(SurgeonError):
    """The server answered that the request is malformed."""


@dataclass(frozen=True)
class Reply:
    """One streamed completion. Times are clock readings; token counts are the server's."""

    sent: float
    first: float
    last: float
    tokens: int
    tokens_in_first: int
    prompt_tokens: int
    cached_tokens: int
    reasoned: bool


def read_reply(sent: float, lines: Iterable[tuple[float, bytes]]) -> Reply:
    """Sum up server-sent events, each line with its time of arrival."""
    arrivals: list[tuple[float, int, int]] = []  # time, characters, running token count or 0
    usage: dict[str, Any] = {}
    finished = reasoned = False
    for now, line in lines:
        if not line.startswith(b"data:"):
            continue
        if line[5:].strip() == b"[DONE]":
            finished = True
            break
        event = json.loads(line[5:])
        if event.get("error"):
            raise SurgeonError(f"The server failed in the middle of a reply: {_complaint(line[5:])}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            characters = sum(len(delta.get(field) or "") for field in _TEXT_FIELDS)
            reasoned |= characters > len(delta.get("content") or "")
            finished |= bool(choice.get("finish_reason"))
            count = int(usage.get("completion_tokens") or 0)
            # Special tokens have no text, and show only in a running count.
            if characters or (count and (not arrivals or 0 < arrivals[-1][2] < count)):
                arrivals.append((now, characters, count))
    if not finished:
        raise SurgeonError("The reply was cut off, or was not streamed. See the server's log.")
    if not arrivals:
        raise SurgeonError("The server sent an empty reply. Check the model's chat template.")
    if not usage.get("completion_tokens"):
        raise SurgeonError(
            "The server reports no token counts (stream_options.include_usage). Counting its chunks would be wrong, "
            "since one chunk can hold several tokens."
        )
    tokens = int(usage["completion_tokens"])
    first, characters, count = arrivals[0]
    return Reply(
        sent=sent,
        first=first,
        last=arrivals[-1][0],
        tokens=tokens,
        # Without a running count, the first chunk's share of the text stands for its share of the tokens.
        tokens_in_first=count or max(1, round(tokens * characters / sum(size for _, size, _ in arrivals))),
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        reasoned=reasoned,
    )


def _complaint(body: bytes) -> str:
    """The message in an error body."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace").strip()


class Server:
    """One address. Connections go straight to it: no proxy distorts the times, and no redirect receives the key."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600) -> None:
        try:
            address = urlsplit(url if "://" in url else f"http://{url}")
            if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
                raise ValueError
        except ValueError:
            raise SurgeonError("The URL is not valid. Expected one like http://localhost:8000.") from None
        if "@" in address.netloc or address.query:
            raise SurgeonError("The URL cannot hold credentials or a query. Give a key with --api-key.")
        self._key = (api_key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SurgeonError("The API key has characters that an HTTP header cannot carry.")
        self._address, self._timeout = address, timeout
        self._root = quote(re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", address.path), safe="/%")
        self.url = f"{address.scheme}://{address.netloc}{self._root}"

    def models(self) -> dict[str, dict[str, Any]]:
        """The served models' cards, by name."""
        with self._request("/v1/models") as response:
            return {str(card["id"]): card for card in json.load(response)["data"]}

    def complete(self, body: dict[str, Any]) -> Reply:
        payload = json.dumps(body).encode()
        sent = perf_counter()
        with self._request("/v1/chat/completions", payload) as response:
            return read_reply(sent, ((perf_counter(), line) for line in response))

    def counters(self, model: str) -> Counter[str]:
        """vLLM's counters, summed over engines, with '@N' after those of draft position N. Others have none."""
        try:
            with self._request("/metrics") as response:
                samples = _SAMPLE.findall(response.read().decode(errors="replace"))
        except SurgeonError:
            return Counter()
        # An alias or an adapter is counted under the base model's name.
        own = [sample for sample in samples if f'model_name="{model}"' in sample[1]]
        totals: Counter[str] = Counter()
        for name, labels, value in own or samples:
            position = re.search(r'\bposition="(\d+)"', labels)
            totals[f"{name}@{position[1]}" if position else name] += round(float(value))
        return totals

    @contextmanager
    def _request(self, path: str, payload: bytes | None = None) -> Iterator[HTTPResponse]:
        """Yield a successful response. Whatever goes wrong while it is read becomes one line."""
        where = self.url + path
        connect = HTTPSConnection if self._address.scheme == "https" else HTTPConnection
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        try:
            with closing(connect(self._address.netloc, timeout=self._timeout)) as connection:
                connection.request("POST" if payload else "GET", self._root + path, payload, headers)
                with connection.getresponse() as response:
                    if response.status in (401, 403):
                        raise SurgeonError(f"{where} answered {response.status}. Give a valid key with --api-key.")
                    if response.status != 200:
                        detail = response.getheader("Location") or _complaint(response.read(1 << 16))
                        kind = Rejected if response.status in (400, 422) else SurgeonError
                        raise kind(f"{where} answered {response.status}: {detail or response.reason}")
                    yield response
        except SurgeonError as error:
            raise type(error)(self._quotable(error)) from None
        except TimeoutError:
            raise SurgeonError(f"{where} was silent for {self._timeout:g} s. Raise --timeout to wait longer.") from None
        except (OSError, HTTPException) as error:
            raise SurgeonError(f"No answer from {where}: {self._quotable(error)}. Is the server up?") from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            raise SurgeonError(f"{where} does not answer as an OpenAI-compatible server does.") from None

    def _quotable(self, error: Exception) -> str:
        """Some servers echo the key in their complaints, and some send a whole page."""
        return (str(error).replace(self._key, "***") if self._key else str(error))[:500]
