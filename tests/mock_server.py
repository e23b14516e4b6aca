"""An OpenAI-compatible server on loopback that streams and counts as vLLM does. A word is a token."""

import json
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockServer(ThreadingHTTPServer):
    """Tests set the attributes to choose how it behaves."""

    key = None
    strict = False  # rejects vLLM's extensions
    usage = True
    metrics = True
    drafted, accepted = 2, 1  # tokens a step
    field = "content"
    reply_tokens = None
    other_clients = 0
    cached = False
    failure = None  # "cut", "event", "page" or "redirect"
    barrier = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cards = [{"id": "mock", "root": "/models/mock", "max_model_len": 8192}]
        self.requests = []
        # The server has a past, which must not show in a measurement.
        self.counts = Counter(drafts=1e6, draft_tokens=2e6, accepted_tokens=2e6, generated=3e6)
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def exposition(self):
        lines = ["# TYPE vllm:spec_decode_num_drafts_total counter"]
        for engine in (0, 1):
            labels = f'engine="{engine}",model_name="mock"'
            lines.append(f"vllm:generation_tokens_total{{{labels}}} {engine * self.counts['generated']:.9e}")
            for name in ("drafts", "draft_tokens", "accepted_tokens") if self.drafted else ():
                lines.append(f"vllm:spec_decode_num_{name}_total{{{labels}}} {engine * self.counts[name]:.9e}")
                lines.append(f"vllm:spec_decode_num_{name}_created{{{labels}}} 1.79e+09")
            for position in range(self.drafted):
                name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
                lines.append(f'{name}{{{labels},position="{position}"}} {engine * self.counts[position]:.1f}')
        lines.append(f'vllm:spec_decode_num_draft_tokens_total{{model_name="other"}} {len(self.requests) * 100}.0')
        return "\n".join(lines) + "\n"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def event(self, value):
        self.wfile.write(f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode())

    def do_GET(self):
        server = self.server
        if server.failure == "redirect":
            self.answer(307, "", Location=f"{server.url}/elsewhere")
        elif server.failure == "page":
            self.answer(200, "<html>Welcome</html>")
        elif self.path == "/metrics" and server.metrics:
            self.answer(200, server.exposition())
        elif server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            self.answer(401, {"error": "Unauthorized"})
        elif self.path == "/v1/models" and server.cards is not None:
            self.answer(200, {"data": server.cards})
        else:
            self.answer(404, {"detail": "Not Found"})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.answer(401, {"error": "Unauthorized"})
        if server.strict and "chat_template_kwargs" in body:
            return self.answer(400, {"error": {"message": "Unknown field chat_template_kwargs"}})
        server.requests.append(body)
        if server.barrier and len(server.requests) > 1:
            server.barrier.wait(timeout=60)
        prompt_tokens = len(body["messages"][0]["content"].split())
        tokens = server.reply_tokens or body["max_tokens"]
        running = body["stream_options"].get("continuous_usage_stats") and server.usage

        def usage(sent):
            details = {"cached_tokens": prompt_tokens if server.cached else 0}
            return {"prompt_tokens": prompt_tokens, "completion_tokens": sent, "prompt_tokens_details": details}

        self.answer(200, ": a comment\n\n")
        self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        sent = 0
        while sent < tokens:
            step = min(1 + server.accepted, tokens - sent) if sent else 1
            with server.lock:
                server.counts["generated"] += step * (1 + server.other_clients)
                if sent:
                    server.counts.update(drafts=1, draft_tokens=server.drafted, accepted_tokens=server.accepted)
                    server.counts.update(range(server.accepted))
            sent += step
            # U+2028 is a line break to str.splitlines, and none in an event stream.
            choice = {"delta": {server.field: "word\u2028" * step}}
            self.event({"choices": [choice], "usage": usage(sent) if running else None})
            if server.failure == "cut":
                return None
            if server.failure == "event":
                return self.event({"error": {"message": f"engine \x1b[2Jdied for {self.headers['Authorization']}"}})
        self.event({"choices": [{"delta": {}, "finish_reason": "length"}]})
        if server.usage:
            self.event({"choices": [], "usage": usage(sent)})
        self.wfile.write(b"data: [DONE]\n\n")
