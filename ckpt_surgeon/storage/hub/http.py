"""Requests to the Hub. The library's own helpers check no range, have no timeout and do not resume a cut body.

No message quotes a URL, a header or a reply, since any of them may hold the token or a signature.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from ckpt_surgeon import limits
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.errors import SurgeonError, TransientError
from ckpt_surgeon.version import VERSION
from ckpt_surgeon.workers import Cancelled, stop_if_cancelled

T = TypeVar("T")
PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0)
_LOOKUP_RETRIES = 2  # without a network, a mistyped path must not take half a minute
_PATIENCE_SECONDS = 600  # two of the Hub's rate limit windows
_REDIRECTS = 10
_LOG_IN = "log in with 'hf auth login' or set HF_TOKEN"
log = logging.getLogger("ckpt_surgeon")


class UnknownModel(SurgeonError):
    """The Hub does not tell a missing model from a private one."""


class Unreachable(TransientError):
    """Every try failed."""


class _Setback(Exception):
    """One try failed. `pause` is what the server asked for."""

    def __init__(self, reason: str, pause: int = 0) -> None:
        super().__init__(reason)
        self.pause = pause


def wait_until(ready: Callable[[float], object]) -> None:
    while not ready(0.1):
        stop_if_cancelled()


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


class Client:
    """Speaks for one repository, from any thread."""

    def __init__(self, hub_id: str, revision: str) -> None:
        self.hub_id, self.revision = hub_id, revision
        try:
            self._home = httpx.URL(constants.ENDPOINT)
            if self._home.scheme not in ("http", "https") or not self._home.host:
                raise httpx.InvalidURL("")
        except httpx.InvalidURL:
            raise SurgeonError("HF_ENDPOINT is no http or https address.") from None
        self._targets: dict[str, httpx.URL] = {}
        self._limited_until = 0.0

    def page(self, path: str, query: bytes | None = None) -> tuple[bytes, bytes | None]:
        """A reply of the API, and the query for the next page. A mirror's links may name another host."""

        def attempt() -> tuple[bytes, bytes | None]:
            with self._opened(url, {}) as response:
                body = bytearray()
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > limits.JSON_BYTES:
                        raise SurgeonError(f"{self.hub_id}: the Hub's description of it is too large.")
                link = response.links.get("next")
                return bytes(body), httpx.URL(link["url"]).query if link else None

        url = httpx.URL(f"{constants.ENDPOINT}/api/models/{self.hub_id}/{path}", query=query)
        return self._persist(attempt, "look it up", PAUSES[:_LOOKUP_RETRIES], threading.Event())

    def fill(self, buffer: Array, name: str, url: str, size: int, offset: int, stopped: threading.Event) -> None:
        """With the bytes from `offset` on of a file of that size. Each try goes on where the last one stopped."""
        filled, last = 0, offset + len(buffer) - 1

        def attempt() -> None:
            nonlocal filled
            first = offset + filled
            span = None if (first, last) == (0, size - 1) else f"{first}-{last}"
            headers = {"accept-encoding": "identity"} | ({"range": f"bytes={span}"} if span else {})
            target = self._targets.get(url) or httpx.URL(url)
            try:
                with self._opened(target, headers, remembered=target != url) as response:
                    _require_exactly(response, span, size)
                    self._targets[url] = response.url
                    for chunk in response.iter_bytes():
                        if stopped.is_set():
                            raise Cancelled
                        if filled + len(chunk) > len(buffer):
                            raise TransientError(f"{self.hub_id}: the server sent more of {name} than was asked for.")
                        buffer[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                        filled += len(chunk)
                if filled < len(buffer):
                    raise _Setback("the reply was cut short")
            except _Setback:
                # The address may have expired, or lead to a server that is down.
                self._targets.pop(url, None)
                if filled < len(buffer):
                    raise

        self._persist(attempt, f"fetch {name}", PAUSES, stopped, lambda: filled)

    def _persist(
        self,
        attempt: Callable[[], T],
        job: str,
        pauses: tuple[float, ...],
        stopped: threading.Event,
        progress: Callable[[], int] = int,
    ) -> T:
        """Only tries that bring nothing count against the limit."""
        failures, reached, waited, pause = 0, 0, 0.0, 0.0
        while not stopped.wait(max(pause, self._limited_until - time.monotonic())):
            try:
                return attempt()
            except _Setback as setback:
                if progress() > reached:
                    failures, reached, waited = 0, progress(), 0.0
                waited += setback.pause
                if failures == len(pauses) or waited > _PATIENCE_SECONDS:
                    raise Unreachable(
                        f"{self.hub_id}: could not {job} at {self._home.host}: {setback}. Try again later; "
                        "a build resumes from its finished shards."
                    ) from None
                pause, failures = pauses[failures], failures + 1
                if setback.pause:
                    self._hold_all(setback.pause)
        raise Cancelled

    def _hold_all(self, seconds: int) -> None:
        now = time.monotonic()
        if self._limited_until < now:
            log.warning("note: The Hub asks for a pause of %d s. Waiting.", seconds)
        self._limited_until = max(self._limited_until, now + seconds)

    @contextmanager
    def _opened(self, url: httpx.URL, headers: dict[str, str], remembered: bool = False) -> Iterator[httpx.Response]:
        """A successful reply, with its body unread. Redirects are followed here, to keep the token at home."""
        try:
            for _ in range(_REDIRECTS):
                at_home = _origin(url) == _origin(self._home)
                with get_session().stream(
                    "GET",
                    url,
                    headers=_identity(at_home) | headers,
                    timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                    follow_redirects=False,
                ) as response:
                    if response.is_success:
                        yield response
                        return
                    if not response.next_request:
                        raise self._failure(response, final=at_home and not remembered)
                    url = response.next_request.url
            raise _Setback("its redirects never end")
        except httpx.TimeoutException:
            raise _Setback(f"no data came for {constants.HF_HUB_DOWNLOAD_TIMEOUT} s") from None
        except httpx.ConnectError as error:
            raise _Setback(f"no connection ({error})") from None
        except (httpx.RequestError, httpx.InvalidURL) as error:
            raise _Setback(f"the connection broke ({type(error).__name__})") from None

    def _failure(self, response: httpx.Response, final: bool) -> Exception:
        """A refusal is final if it comes from the Hub itself. Elsewhere it means that a signature has expired."""
        status, code = response.status_code, response.headers.get("x-error-code")
        if code == "GatedRepo":
            return TransientError(f"{self.hub_id} is gated. Accept its terms on its page on the Hub, then {_LOG_IN}.")
        if code == "RevisionNotFound":
            return SurgeonError(f"{self.hub_id} has no branch, tag or commit '{self.revision}'.")
        if code == "EgressLimitReached":
            return TransientError(f"{self.hub_id}: your account has used up its download allowance on the Hub.")
        if status == 429:
            pause = _pause(response)
            return _Setback("too many requests (HTTP 429)" + f", for another {pause} s" * bool(pause), pause)
        if status >= 500 or status == 408 or not (final or code == "RepoNotFound"):
            return _Setback(f"the server answered HTTP {status}", _pause(response))
        if status == 401 and "Invalid credentials" in response.headers.get("x-error-message", ""):
            return TransientError(f"{self.hub_id}: the Hub rejects your token. To replace it, {_LOG_IN}.")
        if status in (401, 404) and "/api/models/" in response.url.path and "/revision/" in response.url.path:
            if status == 404 and not code and self.revision != "main":  # a mirror does not say which
                return SurgeonError(f"{self.hub_id}: {self._home.host} lacks it, or its revision '{self.revision}'.")
            return UnknownModel(
                f"{self.hub_id} is neither a folder nor a model on the Hub. For a private model, {_LOG_IN}."
            )
        return TransientError(
            f"{self.hub_id}: {self._home.host} refuses it (HTTP {status}). Check the id, your token and HF_ENDPOINT."
        )


def _identity(with_token: bool) -> dict[str, str]:
    """Asked for each time, since the library renews a token that expires during a build."""
    headers = build_hf_headers(
        token=None if with_token else False, library_name="ckpt-surgeon", library_version=VERSION
    )
    if not re.fullmatch("[ -~]*", headers.get("authorization", "")):
        raise SurgeonError(f"Your Hub token holds characters that no token has. To replace it, {_LOG_IN}.")
    return headers


def _pause(response: httpx.Response) -> int:
    if re.fullmatch("[0-9]{1,9}", seconds := response.headers.get("retry-after", "")):
        return int(seconds)
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds + 1 if limit and not limit.remaining else 0


def _require_exactly(response: httpx.Response, span: str | None, size: int) -> None:
    headers, encoded = response.headers, response.headers.get("content-encoding", "identity") != "identity"
    if span is None:
        if response.status_code != 200 or not (encoded or headers.get("content-length", str(size)) == str(size)):
            raise _Setback("the reply does not have the file's listed size")
    elif response.status_code != 206:
        raise _Setback("the server ignores byte ranges (files from 'hf download' need none)")
    elif encoded or headers.get("content-range") != f"bytes {span}/{size}":
        raise _Setback("the server sent another byte range than was asked for")
