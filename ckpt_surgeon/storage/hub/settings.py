"""Environment variables that huggingface_hub parses while it is imported, where a bad value is a bare ValueError."""

import os
from urllib.parse import urlsplit

_LONGEST_TIMEOUT_SECONDS = 2**31 - 1  # People set huge values to mean no timeout. Larger ones can overflow in sockets.
INVALID_ENDPOINT = "HF_ENDPOINT is not an http or https address."


def invalid_setting() -> str | None:
    """A message about the first variable that cannot be used, if there is one."""
    for name in ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"):
        if name in os.environ and not _is_timeout(os.environ[name]):
            return f"{name} must be a whole number of seconds, such as 10, and is '{os.environ[name][:40]}'."
    if "HF_ENDPOINT" in os.environ and not _is_address(os.environ["HF_ENDPOINT"]):
        return INVALID_ENDPOINT
    return None


def _is_timeout(text: str) -> bool:
    try:
        return 0 <= int(text) <= _LONGEST_TIMEOUT_SECONDS
    except ValueError:
        return False


def _is_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        host, _port = url.hostname or "", url.port  # reading the port validates it
        host.encode("idna")
        text.encode()
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(host)
