"""Reading repositories on the Hub by byte range."""

import os
from urllib.parse import urlsplit

INVALID_ENDPOINT = "HF_ENDPOINT is not an http or https address."


def invalid_setting() -> str | None:
    """A message about the first variable that fails the same call as in the library, if there is one."""
    for name in ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"):
        try:
            int(os.environ.get(name, "0"))
        except ValueError:
            return f"{name} must be a whole number of seconds, such as 10, and is '{os.environ[name][:40]}'."
    try:
        _port = urlsplit(os.environ.get("HF_ENDPOINT", "")).port  # reading the port validates it
    except ValueError:
        return INVALID_ENDPOINT
    return None
