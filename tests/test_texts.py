"""Training data in its usual shapes and containers."""

import csv
import gzip
import json
import os
import random
import subprocess
import sys
import threading
import tracemalloc
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import datasets
import pytest

from ckpt_surgeon.core.text import Chat
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.texts.files import locations_of
from ckpt_surgeon.texts.reading import read_spread, read_text


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def sharegpt(*pairs):
    return [{"from": role, "value": content} for role, content in pairs]


SYSTEM, USER, GOOD, BAD = turns(("system", "s"), ("user", 'q, "é"\n;'), ("assistant", "007"), ("assistant", "None"))
Q, A, B = USER["content"], GOOD["content"], BAD["content"]
FUNCTION = {"name": "f", "arguments": {"at": 0.3, "on": "2024-01-02"}}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
WITH_TOOL = [USER, CALL, {"role": "tool", "content": "r"}, GOOD]
SHAPES = {
    "text": ({"id": 1, "text": "2024-01-02"}, ["2024-01-02"]),
    "messages": ({"messages": WITH_TOOL}, [WITH_TOOL]),
    "parts": ({"messages": turns(("user", [{"type": "text", "text": Q}]))}, [[USER]]),
    "sharegpt": (
        {
            "system": "s",
            "conversations": sharegpt(
                ("human", Q), ("function_call", json.dumps(FUNCTION)), ("observation", "r"), ("gpt", A)
            ),
        },
        [[SYSTEM, *WITH_TOOL]],
    ),
    "alpaca": (
        {"system": "s", "history": [[Q, B]], "instruction": "i", "input": "j", "output": A},
        [[SYSTEM, USER, BAD, *turns(("user", "i\n\nj")), GOOD]],
    ),
    "alpaca with its text": ({"instruction": Q, "input": "", "output": A, "text": f"{Q} {A}"}, [f"{Q} {A}"]),
    "text as the input": ({"instruction": "i", "text": "j", "output": A}, [[*turns(("user", "i\n\nj")), GOOD]]),
    "a reply in JSON": (
        {"question": Q, "answer": '{"from": "Paris", "value": 3}'},
        [[USER, *turns(("assistant", '{"from": "Paris", "value": 3}'))]],
    ),
    "completion": ({"Prompt": Q, "Completion": A}, [[USER, GOOD]]),
    "completion in turns": ({"prompt": [SYSTEM, USER], "completion": [GOOD]}, [[SYSTEM, USER, GOOD]]),
    "pair": ({"prompt": Q, "chosen": A, "rejected": B}, [[USER, GOOD], [USER, BAD]]),
    "pair of texts": ({"chosen": A, "rejected": B}, [A, B]),
    "pair of chats": (
        {"prompt": Q, "messages": [USER, GOOD], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        [[USER, GOOD], [USER, BAD]],
    ),
    "pair of chats after a system prompt": (
        {"prompt": [SYSTEM, USER], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        [[SYSTEM, USER, GOOD], [SYSTEM, USER, BAD]],
    ),
    "sharegpt pair": (
        {
            "conversations": sharegpt(("human", Q)),
            "chosen": sharegpt(("gpt", A))[0],
            "rejected": sharegpt(("gpt", B))[0],
        },
        [[USER, GOOD], [USER, BAD]],
    ),
}


def write_table(path, records, delimiter, cell=json.dumps):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        rows = [[v if isinstance(v, str) else cell(v) for v in record.values()] for record in records]
        csv.writer(file, delimiter=delimiter).writerows([list(records[0]), *rows])


def write_lines(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


CONTAINERS = {
    "a [1].jsonl": write_lines,
    "a.txt": write_lines,
    "a.json": lambda path, records: path.write_text(json.dumps(records)),
    "wrapped.json": lambda path, records: path.write_text(json.dumps({"data": records}, indent=2)),
    "a.json.gz": lambda path, records: path.write_bytes(gzip.compress(json.dumps(records, indent=1).encode())),
    "a.csv": lambda path, records: write_table(path, records, ","),
    "pandas.csv": lambda path, records: write_table(path, records, ";", repr),
    "a.tsv": lambda path, records: write_table(path, records, "\t"),
    "a.parquet": lambda path, records: datasets.Dataset.from_list(records).to_parquet(path),
    "saved": lambda path, records: datasets.Dataset.from_list(records).save_to_disk(path),
    "folder": lambda path, records: [write_lines(path / f"{n}.jsonl", [each]) for n, each in enumerate(records)],
}


def contents(text):
    return [each.messages if isinstance(each, Chat) else each for each in text.documents]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_read_whole_from_each_container(tmp_path, shape):
    (record, wanted), facts = SHAPES[shape], set()
    for name, write in CONTAINERS.items():
        write(tmp_path / name, [record, record])
        text = read_text(tmp_path / name)
        assert contents(text) == wanted * 2 and not text.warnings, name
        facts.add((text.read_as, text.sha256))
    assert len(facts) == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "title,body\nx,y\n", "line 2 must be .* Its fields are 'title', 'body'"),
        ("a.txt", '{"q": "x", "a": "y"}\n', "Its fields are 'q', 'a'"),
        ("a.txt", '[\n {"q": "x"}\n]', "record 1 must be .* Its fields are 'q'"),
        ("a.txt", '{"text": "x"}\n{"text": "a "b c" d"}\n', "line 2 is not JSON"),
        ("a.txt", "prompt,completion\ra,b\rc,d,e\r", "line 3 is not CSV"),
        ("a.csv", "role,content\nuser,x\n", "Its fields are 'role', 'content'"),
        ("a.csv", "text\nx\nx, y\n", "line 3 is not CSV: it has 2 cells"),
        ("a.csv", 'text\n"x\ny\n', "is not CSV"),
        ("a.csv", "prompt,chosen\nx,\"[{'role': 'user', 'content': ''} {}]\"\n", "In a cell, it must be JSON"),
        ("a.json", '[\n{"text": "x"},\n{"text": x}]', "line 3 is not JSON"),
        ("a.jsonl", "\n", "holds no text"),
        ("a.parquet", "text", "cannot be read as Parquet"),
        ("a.jsonl.gz", "text", "cannot be read as JSON"),
        ("a.yaml", "- text: x", "files are not read"),
    ],
)
def test_structured_data_is_never_read_as_prose(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(SurgeonError, match=cause):
        read_text(tmp_path / name)


@pytest.mark.parametrize("table", ["sep=;\nTitle, 2024\n\nprompt;response\nq;007\n;\n", 'Prompt, Response\nq, "007"'])
def test_a_table_as_people_save_it(tmp_path, table):
    (tmp_path / "a.csv").write_text(table)
    assert contents(read_text(tmp_path / "a.csv")) == [turns(("user", "q"), ("assistant", A))]


def test_values_of_mixed_types_in_parquet(tmp_path):
    records = [{"messages": turns(("user", [{"type": "text", "text": Q}]), ("assistant", "a"))}]
    features = datasets.Features(messages=datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}))
    datasets.Dataset.from_list(records, features).to_parquet(tmp_path / "a.parquet")
    assert contents(read_text(tmp_path / "a.parquet")) == [turns(("user", Q), ("assistant", "a"))]


def test_prose_and_files_that_are_left_out_are_named(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"prompt": Q, "response": A, "source": "a b", "rationale": "so " * 20}])
    for name in ("README.md", "b.docx"):
        (tmp_path / name).write_text("x")
    files, fields = read_text(tmp_path).warnings
    assert files.endswith("left out: b.docx.") and fields.endswith("not read: 'rationale'.")


@pytest.mark.parametrize(
    ("record", "name"),
    [({"system": "s", "text": Q}, "system"), ({"question": Q, "choices": ["a", "b"], "answer": 1}, "choices")],
)
def test_a_short_part_of_a_sample_that_is_left_out_is_named(tmp_path, record, name):
    (warning,) = read_text(write_lines(tmp_path / "a.jsonl", [record])).warnings
    assert warning.endswith(f"not read: '{name}'.")


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_strings_in_a_text_file(tmp_path, indent):
    (tmp_path / "a.txt").write_text(json.dumps([Q, "b ] c"], indent=indent))
    assert contents(read_text(tmp_path / "a.txt")) == [Q, "b ] c"]


@pytest.mark.parametrize(
    "start", ["[1] {a}, text", '{"a": 1} is an object.', '{"a": 1}\n', '["a"] is', "Text, context, and meaning\n"]
)
def test_a_plain_file_is_one_document_as_it_is(tmp_path, start):
    content = start + "[1] {a}, text\n" * 5000
    (tmp_path / "a").write_text(content, encoding="utf-8-sig", newline="\r\n")
    for text in (read_text(tmp_path / "a"), read_spread(tmp_path / "a", len(content))):
        assert text.documents == [content] and text.sha256 == sha256(content.encode()).hexdigest()


def test_a_pipe_is_read_once(tmp_path):
    path = write_lines(tmp_path / "a", [{"text": str(number)} for number in range(100)])
    source, sink = os.pipe()
    os.write(sink, path.read_bytes())
    os.close(sink)
    assert read_spread(f"/dev/fd/{source}", 20).documents == read_spread(path, 20).documents
    os.close(source)


def test_only_the_needed_part_is_held(tmp_path):
    filler = random.Random(0).randbytes(5000).hex()
    path = write_lines(tmp_path / "a.jsonl", ({"text": f"{number:04} {filler}"} for number in range(1000)))
    read_text(path, 1)  # for its imports
    tracemalloc.start()
    start, spread = read_text(path, 25_000), read_spread(path, 100_050)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 10
    assert start.read_as == "3 plain documents (only the start was read)" and start.starts == spread.starts
    assert [int(each[:4]) for each in spread.documents] == list(range(0, 1000, 100))


def test_a_mistyped_path_is_no_hub_id(tmp_path):
    (tmp_path / "data").mkdir()
    given = ["org/name", "org/name:subset:test@v1", "data/absent", "absent/a.jsonl.gz", "./org/name"]
    assert locations_of(given, tmp_path) == (*given[:2], *(tmp_path / each for each in given[2:]))


class DatasetHub(BaseHTTPRequestHandler):
    """The Hub's side of one dataset, org/name, whose files lie in `server.folder`."""

    def do_GET(self):
        folder, path, commit = self.server.folder, urlsplit(self.path).path, "c0ffee" + "0" * 34
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        files = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": f.name} for f in folder.iterdir()]
        file, status, body = folder / path.rpartition("/")[2], 200, b""
        headers = {"X-Repo-Commit": commit, "ETag": file.name}
        if "/org/name" not in path:
            status, headers["X-Error-Code"] = 404, "RepoNotFound"
        elif path.endswith(f"/tree/{commit}"):
            body = json.dumps(files).encode()
        elif "/paths-info/" in path:
            body = b"[]"
        elif path.startswith("/api/") and "/tree/" not in path:
            body = json.dumps({"id": "org/name", "sha": commit}).encode()
        elif file.is_file():
            first, _, last = (self.headers["Range"] or "bytes=0-").removeprefix("bytes=").partition("-")
            body = file.read_bytes()[int(first) : int(last) + 1 if last else None]
            status = 206 if self.headers["Range"] else 200
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


READ_EACH = """
import sys
from ckpt_surgeon.errors import SurgeonError
from ckpt_surgeon.texts.reading import read_text
for name in sys.argv[1:]:
    try:
        print(read_text(name).sha256)
    except SurgeonError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("container", ["a.parquet", "a.json.gz"])
def test_a_dataset_on_the_hub_is_read_as_its_files_are(tmp_path, container):
    suffix = container.removeprefix("a.")
    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetHub) as server:
        server.folder = folder = tmp_path / "dataset"
        folder.mkdir()
        for split, shape in (("train", "sharegpt"), ("test", "pair")):
            CONTAINERS[container](folder / f"{split}.{suffix}", [SHAPES[shape][0]])
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # With a revision and without download counts, the library asks no other host.
        ids = ["org/name@v1", "org/name:test@v1", "org/name:dev@v1", "org/absent@v1"]
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        settings |= {"HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", READ_EACH, *ids]
        train, test, split, absent = subprocess.check_output(command, env=os.environ | settings, text=True).splitlines()
        server.shutdown()
    assert [train, test] == [read_text(folder / f"{name}.{suffix}").sha256 for name in ("train", "test")]
    assert "no split 'dev'" in split and "'train', 'test'" in split
    assert "no such file or folder" in absent and "doesn't exist on the Hub" in absent
