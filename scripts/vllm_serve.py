"""Start the serve command that `inspect --serve` prints, as printed, and put it under its full load.

    python scripts/vllm_serve.py CHECKPOINT --gpu h100 --memory 28GB

The arguments go to `inspect`, and the engine must be vLLM. The server gets a chat, as many requests at once as it
allows, and a prompt that fills its context. One line of JSON gives the times, the preemptions, and the most GPU memory
that it took. Nothing else may take or free memory on that GPU meanwhile.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from random import Random
from threading import Thread
from urllib.request import Request, urlopen

_ADDRESS = "http://127.0.0.1:8000"
_ANSWER_TOKENS = 32


def printed_command(arguments: list[str]) -> str:
    command = [sys.executable, "-m", "ckpt_surgeon", "inspect", *arguments, "--serve", "--json"]
    return json.loads(subprocess.check_output(command))["serve"]["command"]


def used_memory() -> int:
    command = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(command)) << 20


def ask(path: str, **body: object) -> str:
    data = json.dumps(body).encode() if body else None
    with urlopen(Request(_ADDRESS + path, data, {"Content-Type": "application/json"}), timeout=600) as reply:
        return reply.read().decode()


def complete(length: int, seed: int) -> None:
    prompt = Random(seed).choices(range(200), k=length)
    reply = ask("/v1/completions", prompt=prompt, max_tokens=_ANSWER_TOKENS, ignore_eos=True)
    assert json.loads(reply)["usage"]["completion_tokens"] == _ANSWER_TOKENS, reply


def wait_for_context(server: subprocess.Popen) -> int:
    while server.poll() is None:
        with suppress(OSError):
            return json.loads(ask("/v1/models"))["data"][0]["max_model_len"]
        time.sleep(1)
    sys.exit("The server did not start.")


def preemptions() -> float:
    return float(re.search(r"^vllm:num_preemptions_total\S* (\S+)", ask("/metrics"), re.MULTILINE)[1])


def under_load(command: str) -> dict[str, object]:
    with suppress(OSError):
        ask("/health")
        sys.exit(f"Another server answers at {_ADDRESS}.")
    readings, began = [used_memory()], time.monotonic()
    server = subprocess.Popen(command, shell=True, stdout=sys.stderr, start_new_session=True)

    def watch_memory() -> None:
        while server.poll() is None:
            readings.append(used_memory())
            time.sleep(0.2)

    Thread(target=watch_memory, daemon=True).start()
    try:
        context, sequences = wait_for_context(server), int(re.search(r"--max-num-seqs (\d+)", command)[1])
        result = {"command": command, "seconds_to_start": round(time.monotonic() - began)}
        ask("/v1/chat/completions", messages=[{"role": "user", "content": "Hello"}], max_tokens=_ANSWER_TOKENS)
        with ThreadPoolExecutor(sequences) as clients:
            list(clients.map(partial(complete, 64), range(sequences)))
        began = time.monotonic()
        complete(context - _ANSWER_TOKENS, seed=sequences)
        result |= {"context": context, "seconds_for_context": round(time.monotonic() - began)}
        return result | {"preemptions": preemptions(), "most_memory": max(readings) - readings[0]}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print(json.dumps(under_load(printed_command(sys.argv[1:]))))
