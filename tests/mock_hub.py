"""The Hub on loopback: its API on one port, and a store with signed addresses on another.

`python tests/mock_hub.py org/model=FOLDER` serves folders, and prints the traffic at Ctrl-C.
"""

import json
import re
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
SIGNATURE = "secret-signature"


@dataclass
class Request:
    server: str  # "hub" or "store"
    path: str
    range: str | None
    authorization: str | None
    sent: int = 0


class MockHub:
    """Tests set the attributes to choose how it behaves."""

    commit = COMMIT
    token = None  # the only valid one
    gated = False
    private = False
    redirects = True  # as the Hub does; many mirrors serve files themselves
    page_size = 1000
    epoch = 0  # addresses that were signed in another are refused
    upstream = None  # as a mirror, it redirects requests for files to this address
    reply = None  # stands in for every reply of the API

    def __init__(self, repos):
        self.repos = {name: Path(folder) for name, folder in repos.items()}
        self.extra_entries = []
        # One is used up by each request for weights: a status, a status with headers, or a name from `send_file`.
        self.faults = []
        self.api_faults = []
        self.requests = []
        self.stalled, self.closing = threading.Event(), threading.Event()
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        for server, role in zip(self.servers, ("hub", "store"), strict=True):
            server.hub, server.role = self, role
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        self.url, self.store_url = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closing.set()
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def environment(self, home):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)

    def listing(self, repo):
        entries = []
        for path in sorted(self.repos[repo].rglob("*")):
            name, size = path.relative_to(self.repos[repo]).as_posix(), path.stat().st_size
            # Hashing a benchmark's files would take longer than the benchmark.
            content = path.read_bytes() if path.is_file() and size < 100_000_000 else b""
            kind = "file" if path.is_file() else "directory"
            entries.append({"type": kind, "path": name, "size": size, "oid": sha1(content).hexdigest()})
            if content and name.endswith(".safetensors"):
                entries[-1]["lfs"] = {"oid": sha256(content).hexdigest(), "size": size, "pointerSize": 134}
        return entries + self.extra_entries


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        hub = self.hub = self.server.hub
        url = urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        self.record = Request(self.server.role, url.path, self.headers["Range"], self.headers["Authorization"])
        hub.requests.append(self.record)
        if self.server.role == "store":
            if query.get("signature") != f"{SIGNATURE}-{hub.epoch}":
                return self.answer(403)
            org, model, name = unquote(url.path[1:]).split("/", 2)
            return self.send_file(hub.repos[f"{org}/{model}"] / name)

        match = re.fullmatch(
            r"/(?:api/models/|api/cache/)?([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", url.path
        )
        if not match:
            return self.answer(404)
        repo, action, revision, name = map(unquote, match.groups())
        known = hub.token is not None and self.record.authorization == f"Bearer {hub.token}"
        if hub.token and self.record.authorization and not known:
            return self.answer(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if repo not in hub.repos or (hub.private and not known):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"}) if known else self.answer(401)
        if action != "resolve" and hub.api_faults:
            return self.answer(hub.api_faults.pop(0))
        if revision not in (hub.commit, COMMIT, "main", "refs/pr/1"):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if action != "resolve":
            return self.send_api(repo, action, int(query.get("cursor", 0)))
        if hub.upstream:
            return self.answer(307, {"Location": hub.upstream + self.path})
        if hub.gated and not known:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if not hub.redirects or url.path.startswith("/api/cache/"):
            return self.send_file(hub.repos[repo] / name)
        signed = f"{hub.store_url}/{repo}/{quote(name)}?signature={SIGNATURE}-{hub.epoch}"
        return self.answer(302, {"Location": signed if name.endswith(".safetensors") else f"/api/cache{url.path}"})

    def send_api(self, repo, action, cursor):
        hub = self.hub
        if action == "revision":
            return self.answer(200, body=hub.reply or json.dumps({"id": repo, "sha": hub.commit}).encode())
        entries, end = hub.listing(repo), cursor + hub.page_size
        # A mirror passes on links to the host that it mirrors.
        link = {"Link": f'<{hub.store_url}/tree?recursive=true&cursor={end}>; rel="next"'} if end < len(entries) else {}
        return self.answer(200, link, json.dumps(entries[cursor:end]).encode())

    def answer(self, status, headers=None, body=b""):
        self.start(status, {"Content-Length": len(body)} | (headers or {}))
        self.record.sent += len(body)
        self.wfile.write(body)

    def start(self, status, headers):
        self.send_response(status)
        for key, value in headers.items():
            self.send_header(key, str(value))
        self.end_headers()

    def send_file(self, path):
        fault = None
        if path.suffix == ".safetensors":
            with suppress(IndexError):
                fault = self.hub.faults.pop(0)
        if isinstance(fault, int | tuple):
            return self.answer(*(fault if isinstance(fault, tuple) else (fault,)))
        if fault == "loop":
            self.hub.faults.insert(0, fault)
            return self.answer(302, {"Location": self.path})
        size = path.stat().st_size
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.record.range or "") if fault != "whole" else None
        first, last = map(int, span.groups()) if span else (0, size - 1)
        if fault == "shifted":
            first += 1
        count = last + 1 - first + {"long": 1, "short": -1}.get(fault, 0)
        headers = {"Content-Range": f"bytes {first}-{last}/{size + (fault == 'resized')}"} if span else {}
        self.start(206 if span else 200, headers | {"Content-Length": count})
        if fault in ("cut", "stall", "silent"):
            count, self.close_connection = 0 if fault == "silent" else count // 2, True
        with path.open("rb") as file:
            file.seek(first)
            while count and (chunk := file.read(min(count, 1 << 20))):
                self.record.sent += len(chunk)
                self.wfile.write(chunk)
                count -= len(chunk)
        if fault in ("stall", "silent"):
            self.hub.stalled.set()
            self.hub.closing.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with MockHub(dict(argument.split("=", 1) for argument in sys.argv[1:])) as mock, suppress(KeyboardInterrupt):
        print(f"HF_ENDPOINT={mock.url}", flush=True)
        mock.closing.wait()
    at_hub = sum(request.server == "hub" for request in mock.requests)
    print(f"{len(mock.requests)} requests, {at_hub} of them to the Hub itself; {mock.sent:,} bytes")
