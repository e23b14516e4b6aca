"""Requests to the Hub. The library's own helpers check no range, have no timeout and do not resume a cut body.

No message quotes a URL, a header or a reply, since any of them may hold the token or a signature.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from ckpt_surgeon import limits
from ckpt_surgeon.core.dtypes import Array
from ckpt_surgeon.errors import SurgeonError, TransientError
from ckpt_surgeon.storage.hub import INVALID_ENDPOINT
from ckpt_surgeon.version import VERSION
from ckpt_surgeon.workers import Cancelled, stop_if_cancelled

T = TypeVar("T")
PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0)
_LOOKUP_RETRIES = 2  # without a network, a mistyped path must not take half a minute
_LONGEST_WAIT_SECONDS = 600  # two of the Hub's rate limit windows
_LONGEST_TIMEOUT_SECONDS = 1_000_000
_REDIRECTS = 10
# huggingface_hub sends the token to these too, so that a mirror can redirect to the Hub for a gated model.
HUB_ADDRESSES = ("https://huggingface.co", "https://hf.co", "https://hub-ci.huggingface.co")
_LOG_IN = "log in with 'hf auth login' or set HF_TOKEN"
log = logging.getLogger("ckpt_surgeon")


class UnknownModel(SurgeonError):
    """The model does not exist, or is private. The Hub gives the same answer for both."""


class Unreachable(TransientError):
    """No request could be made, or every try failed."""


class _TryFailed(Exception):
    """One try failed. `pause` is the number of seconds that the server asked us to wait."""

    def __init__(self, reason: str, pause: int = 0) -> None:
        super().__init__(reason)
        self.pause = pause


class _Address(NamedTuple):
    url: httpx.URL
    gets_token: bool


def wait_until(ready: Callable[[float], object]) -> None:
    """`ready` waits for at most the seconds that it is given. Between its calls, the work can be cancelled."""
    while not ready(0.1):
        stop_if_cancelled()


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _endpoint() -> httpx.URL:
    try:
        url = httpx.URL(constants.ENDPOINT)
        is_valid = url.scheme in ("http", "https") and bool(url.host)
    except (httpx.InvalidURL, UnicodeError):
        is_valid = False
    if not is_valid:
        raise SurgeonError(INVALID_ENDPOINT)
    return url


def _timeout_seconds() -> int | None:
    """The timeout, or None for a huge or negative one, by which people mean none and which sockets refuse."""
    seconds = constants.HF_HUB_DOWNLOAD_TIMEOUT
    return seconds if 0 < seconds <= _LONGEST_TIMEOUT_SECONDS else None


def may_get_token(url: httpx.URL, endpoint: httpx.URL) -> bool:
    """Whether an address may be sent the token.

    As in huggingface_hub, these may: the endpoint, the Hub itself, and the https form of a plain http endpoint.
    """
    trusted = {_origin(endpoint), *(_origin(httpx.URL(address)) for address in HUB_ADDRESSES)}
    if endpoint.scheme == "http" and endpoint.port is None:
        trusted.add(("https", endpoint.host, None))
    return _origin(url) in trusted


class Client:
    """Makes the requests for one repository. Any thread may use it."""

    def __init__(self, hub_id: str, revision: str) -> None:
        self.hub_id, self.revision = hub_id, revision
        self._endpoint = _endpoint()
        self._redirects: dict[str, _Address] = {}  # where the address of each file last led
        self._paused_until = 0.0

    def page(self, path: str, query: bytes | None = None) -> tuple[bytes, bytes | None]:
        """A reply of the API, and the query for the next page. A mirror's link to that page may name another host."""

        def attempt() -> tuple[bytes, bytes | None]:
            with self._opened(_Address(url, gets_token=True), {}) as (response, _):
                body = bytearray()
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > limits.JSON_BYTES:
                        raise SurgeonError(f"{self.hub_id}: the Hub's description of it is too large.")
                link = response.links.get("next")
                return bytes(body), httpx.URL(link["url"]).query if link else None

        url = httpx.URL(f"{constants.ENDPOINT}/api/models/{self.hub_id}/{path}", query=query)
        return self._with_retries(attempt, "look it up", PAUSES[:_LOOKUP_RETRIES], threading.Event())

    def fill(self, buffer: Array, name: str, url: str, size: int, offset: int, stopped: threading.Event) -> None:
        """Fill the buffer from `offset` of a file of `size` bytes. Each try goes on where the last one stopped."""
        filled, last = 0, offset + len(buffer) - 1

        def attempt() -> None:
            nonlocal filled
            first = offset + filled
            span = None if (first, last) == (0, size - 1) else f"{first}-{last}"
            headers = {"accept-encoding": "identity"}
            if span:
                headers["range"] = f"bytes={span}"
            address = self._redirects.get(url) or _Address(httpx.URL(url), gets_token=True)
            try:
                with self._opened(address, headers, may_have_expired=address.url != url) as (response, reached):
                    _require_requested_bytes(response, span, size)
                    self._redirects[url] = reached
                    for chunk in response.iter_bytes():
                        if stopped.is_set():
                            raise Cancelled
                        if filled + len(chunk) > len(buffer):
                            raise TransientError(f"{self.hub_id}: the server sent more of {name} than was asked for.")
                        buffer[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                        filled += len(chunk)
                if filled < len(buffer):
                    raise _TryFailed("the reply was cut short")
            except _TryFailed:
                # The address may have expired, or lead to a server that is down.
                self._redirects.pop(url, None)
                if filled < len(buffer):
                    raise

        self._with_retries(attempt, f"fetch {name}", PAUSES, stopped, lambda: filled)

    def _with_retries(
        self,
        attempt: Callable[[], T],
        job: str,
        pauses: tuple[float, ...],
        stopped: threading.Event,
        progress: Callable[[], int] = lambda: 0,
    ) -> T:
        """Repeat the attempt after each of the pauses. A try that made progress starts the count again."""
        failures, reached, waited, pause = 0, 0, 0.0, 0.0
        while not stopped.wait(max(pause, self._paused_until - time.monotonic())):
            try:
                return attempt()
            except _TryFailed as failure:
                if progress() > reached:
                    failures, reached, waited = 0, progress(), 0.0
                waited += failure.pause
                if failures == len(pauses) or waited > _LONGEST_WAIT_SECONDS:
                    raise Unreachable(
                        f"{self.hub_id}: could not {job} at {self._endpoint.host}: {failure}. Try again later; "
                        "a build resumes from its finished shards."
                    ) from None
                pause, failures = pauses[failures], failures + 1
                if failure.pause:
                    self._pause_all_threads(failure.pause)
        raise Cancelled

    def _pause_all_threads(self, seconds: int) -> None:
        now = time.monotonic()
        if self._paused_until < now:
            log.warning("note: The Hub asks for a pause of %d s. Waiting.", seconds)
        self._paused_until = max(self._paused_until, now + seconds)

    @contextmanager
    def _opened(
        self, address: _Address, headers: dict[str, str], may_have_expired: bool = False
    ) -> Iterator[tuple[httpx.Response, _Address]]:
        """A successful reply with its body unread, and the address that gave it.

        Redirects are followed here, to decide where the token goes. Once it is dropped, it stays dropped.
        """
        session = _session()
        try:
            for _ in range(_REDIRECTS):
                with session.stream(
                    "GET",
                    address.url,
                    headers=_request_headers(address.gets_token) | headers,
                    timeout=_timeout_seconds(),
                    follow_redirects=False,
                ) as response:
                    if response.is_success:
                        yield response, address
                        return
                    if not response.next_request:
                        raise self._failure(response, is_final=address.gets_token and not may_have_expired)
                    url = response.next_request.url
                    address = _Address(url, address.gets_token and may_get_token(url, self._endpoint))
            raise _TryFailed("its redirects never end")
        except httpx.TimeoutException:
            raise _TryFailed(f"no data came for {constants.HF_HUB_DOWNLOAD_TIMEOUT} s") from None
        except httpx.ConnectError as error:
            raise _TryFailed(f"no connection ({error})") from None
        except (httpx.RequestError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
            raise _TryFailed(f"the connection broke ({type(error).__name__})") from None

    def _failure(self, response: httpx.Response, is_final: bool) -> Exception:
        """The error for a refusal. It is final if it comes from the Hub; elsewhere a signature has expired."""
        host = self._endpoint.host
        status, code = response.status_code, response.headers.get("x-error-code")
        if code == "GatedRepo":
            return TransientError(f"{self.hub_id} is gated. Accept its terms on its page on the Hub, then {_LOG_IN}.")
        if code == "RevisionNotFound":
            return SurgeonError(f"{self.hub_id} has no branch, tag or commit '{self.revision}'.")
        if code == "EgressLimitReached":
            return TransientError(f"{self.hub_id}: your account has used up its download allowance on the Hub.")
        if status == 429:
            pause = _requested_pause(response)
            duration = f", for another {pause} s" if pause else ""
            return _TryFailed(f"too many requests (HTTP 429){duration}", pause)
        if status >= 500 or status == 408 or not (is_final or code == "RepoNotFound"):
            return _TryFailed(f"the server answered HTTP {status}", _requested_pause(response))
        if status == 401 and "Invalid credentials" in response.headers.get("x-error-message", ""):
            return TransientError(f"{self.hub_id}: the Hub rejects your token. To replace it, {_LOG_IN}.")
        if status in (401, 404) and "/api/models/" in response.url.path and "/revision/" in response.url.path:
            if status == 404 and not code and self.revision != "main":  # a mirror does not say which
                return SurgeonError(f"{self.hub_id}: {host} lacks it, or its revision '{self.revision}'.")
            return UnknownModel(
                f"{self.hub_id} is neither a folder nor a model on the Hub. For a private model, {_LOG_IN}."
            )
        return TransientError(
            f"{self.hub_id}: {host} refuses it (HTTP {status}). Check the id, your token and HF_ENDPOINT."
        )


def _session() -> httpx.Client:
    """The library's shared client. Making it reads the proxy and certificate settings from the environment."""
    try:
        return get_session()
    except ImportError:
        problem = "a SOCKS proxy is set, which needs another package: pip install socksio"
    except (ValueError, httpx.InvalidURL):
        problem = "one of HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY is invalid. A proxy is http, https or socks5"
    except OSError:
        problem = "the file that SSL_CERT_FILE, SSL_CERT_DIR or SSLKEYLOGFILE names cannot be used"
    raise Unreachable(f"The Hub cannot be reached: {problem}.")


def _request_headers(with_token: bool) -> dict[str, str]:
    """The headers of one request. They are made anew, since the library renews a token that expires."""
    try:
        headers = build_hf_headers(
            token=None if with_token else False, library_name="ckpt-surgeon", library_version=VERSION
        )
    except Exception as error:  # each place that a token can come from has errors of its own
        raise SurgeonError(
            f"Your Hub token cannot be read ({type(error).__name__}). Check HF_TOKEN_PATH and HF_OIDC_RESOURCE, "
            f"or {_LOG_IN}."
        ) from None
    if not _is_header_text(headers.get("authorization", "")):
        raise SurgeonError(f"Your Hub token holds characters that no token has. To replace it, {_LOG_IN}.")
    if not _is_header_text(headers.get("user-agent", "")):
        raise SurgeonError("HF_HUB_USER_AGENT_ORIGIN must be printable ASCII.")
    return headers


def _is_header_text(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _requested_pause(response: httpx.Response) -> int:
    if re.fullmatch("[0-9]{1,9}", seconds := response.headers.get("retry-after", "")):
        return int(seconds)
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds + 1 if limit and not limit.remaining else 0


def _require_requested_bytes(response: httpx.Response, span: str | None, size: int) -> None:
    """`span` is the requested range, or None for the whole file."""
    headers = response.headers
    encoded = response.headers.get("content-encoding", "identity") != "identity"
    if span is None:
        if response.status_code != 200 or not (encoded or headers.get("content-length", str(size)) == str(size)):
            raise _TryFailed("the reply does not have the file's listed size")
    elif response.status_code != 206:
        raise _TryFailed("the server ignores byte ranges (files from 'hf download' need none)")
    elif encoded or headers.get("content-range") != f"bytes {span}/{size}":
        raise _TryFailed("the server sent another byte range than was asked for")
