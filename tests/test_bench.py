"""`bench` against a loopback mock. The arithmetic of time is tested on recorded clock readings."""

import json
import signal
import socket
import threading

import pytest
from flags import with_defaults
from mock_server import MockServer

from ckpt_surgeon.analysis.intervals import relative_change, student_t
from ckpt_surgeon.bench.runs import METRICS, TASKS, Case, Result, Run, save_run
from ckpt_surgeon.bench.server import read_reply
from ckpt_surgeon.bench.speed import speeds
from ckpt_surgeon.cli.bench import PROMPTS
from ckpt_surgeon.cli.main import main

QUICK = ("--prompts", "code", "--runs", 2, "--max-tokens", 21)


@pytest.fixture
def server():
    with MockServer() as mock:
        yield mock


@pytest.fixture
def bench(capsys, monkeypatch):
    """Run the command; give its standard output (parsed, with --json) and standard error."""
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*args, status=0):
        with pytest.raises(SystemExit) as stop:
            main(["bench", *map(str, args)])
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        assert status == 0 or (err.startswith("error: ") and err.count("\n") == 1)
        return json.loads(out) if "--json" in args else out, err

    return run


def stream(chunks, total, running):
    """Events for (time, tokens) chunks, between an early role and a late count."""
    events, sent = [(0.1, {"choices": [{"delta": {"role": "assistant", "content": ""}}]})], 0
    for time, tokens in chunks:
        sent += tokens
        usage = {"completion_tokens": sent} if running else None
        events.append((time, {"choices": [{"delta": {"content": "word " * tokens}}], "usage": usage}))
    events.append((9, {"choices": [{"delta": {}, "finish_reason": "length"}]}))
    events.append((9, {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": total}}))
    return [(time, b"data: " + json.dumps(event).encode()) for time, event in events]


def saved(path, decode, ttft=(0.1, 0.1), max_tokens=21):
    result = Result(dict(zip(METRICS, map(list, (ttft, decode, decode)), strict=True)), 40, max_tokens, None)
    save_run(Run("http://test", "mock", path.stem, "today", max_tokens, {}, {Case("code", 0, 1): result}, []), path)
    return path


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("first", [1, 3])
def test_decode_speed_counts_tokens_after_the_first_chunk(first, running):
    reply = read_reply(0, stream([(2, first), (2.5, 3), (3, 3), (4, 2)], first + 8, running))
    assert speeds([reply]) == pytest.approx((2, 8 / 2, (first + 8) / 4))


def test_concurrent_streams_add_up_only_in_the_total():
    burst = [read_reply(0, stream([(start, 1), (start + 2, 10)], 11, True)) for start in (1, 3)]
    assert speeds(burst) == pytest.approx((2, 5, 22 / 5))


def test_a_token_without_text_ends_the_prefill():
    silent = (1, b'data: {"choices": [{"delta": {}}], "usage": {"completion_tokens": 1}}')
    reply = read_reply(0, [silent, *stream([(2, 5)], 5, True)[1:]])
    assert speeds([reply])[:2] == pytest.approx((1, 4))


@pytest.mark.parametrize(("freedom", "printed"), [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042), (10_000, 1.960)])
def test_student_t_matches_the_tables(freedom, printed):
    assert student_t(freedom) == pytest.approx(printed, abs=1e-3)


def test_welch_interval():
    # Variances of 1 in two samples of 3: four degrees of freedom.
    assert relative_change([9, 10, 11], [11, 12, 13]) == pytest.approx((0.2, 2.776 * (2 / 3) ** 0.5 / 10), rel=1e-3)


def test_every_case_is_warmed_up_and_repeated(bench, server):
    report, err = bench(server.url, "--concurrency", "1,3", "--depth", 0, "--depth", 2000, *QUICK[2:], "--json")
    cases = [(result["prompt"], result["depth"], result["concurrency"]) for result in report["results"]]
    assert cases == [(kind, depth, streams) for kind in TASKS for depth in (0, 2000) for streams in (1, 3)]
    assert tuple(TASKS) == PROMPTS
    assert sum(request["max_tokens"] == 21 for request in server.requests) == (1 + 2) * 3 * 2 * (1 + 3)
    for result in report["results"]:
        assert result["completion_tokens"] == 21
        assert result["prompt_tokens"] == pytest.approx(result["depth"] + 35, abs=15, rel=0.03)
        assert [len(result["samples"][metric]) for metric in METRICS] == [2, 2, 2]
    assert (report["label"], err) == ("/models/mock", "")


def test_streams_are_concurrent_and_share_no_prefix(bench, server):
    server.barrier = threading.Barrier(4)
    bench(server.url, *QUICK, "--concurrency", 4)
    prompts = [request["messages"][0]["content"] for request in server.requests[1:]]
    assert len({prompt[:12] for prompt in prompts}) == 12
    assert len({prompt[12:] for prompt in prompts}) == 4


def test_acceptance_counts_this_model_during_the_timed_runs(bench, server):
    server.drafted, server.accepted = 5, 3
    (result,) = bench(server.url, *QUICK, "--json")[0]["results"]
    assert result["acceptance"] == {
        "rate": 0.6,
        "tokens_per_step": 4,
        "by_position": [1, 1, 1],
        "counts": {"drafts": 10, "drafted": 50, "accepted": 30, "accepted_by_position": [10, 10, 10]},
    }
    assert "60.0%" in bench(server.url, *QUICK)[0]


@pytest.mark.parametrize("setting", [{"metrics": False}, {"drafted": 0, "accepted": 0}])
def test_no_speculation_is_no_warning(bench, server, setting):
    vars(server).update(setting)
    out, err = bench(server.url, *QUICK)
    assert "No draft acceptance" in out
    assert err == ""


@pytest.mark.parametrize(
    ("setting", "warning"),
    [
        ({"accepted": 0}, "near zero (0.0%)"),
        ({"other_clients": 1}, "other clients"),
        ({"cached": True}, "cache"),
        ({"reply_tokens": 3}, "set --extra to"),
        ({"field": "reasoning"}, "reasoned"),
        ({"field": "reasoning_content"}, "reasoned"),
    ],
)
def test_warnings(bench, server, setting, warning):
    vars(server).update(setting)
    report, err = bench(server.url, *QUICK, "--json")
    assert [warning in text for text in report["warnings"]] == [True]
    assert warning in err


def test_a_strict_server_gets_standard_fields_only(bench, server):
    server.strict = True
    bench(server.url, *QUICK, "--extra", '{"temperature": 0.7}')
    request = server.requests[-1]
    assert request.keys() == {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}
    assert (request["stream_options"], request["temperature"]) == ({"include_usage": True}, 0.7)


@pytest.mark.parametrize("form", ["{}/", "{}/v1", "{}/v1/", "{}/v1/chat/completions", "127.0.0.1:{port}"])
def test_forms_of_the_url(bench, server, form):
    assert bench(form.format(server.url, port=server.server_port), *QUICK, "--json")[0]["url"] == server.url


def test_choice_of_model(bench, server):
    server.cards.append({"id": "second"})
    assert "mock, second" in bench(server.url, status=2)[1]
    assert "Did you mean 'second'" in bench(server.url, "--model", "secnd", status=2)[1]
    server.cards = None
    assert bench(server.url, *QUICK, "--model", "unlisted", "--json")[0]["model"] == "unlisted"


@pytest.mark.parametrize(
    ("setting", "args", "cause"),
    [
        ({"usage": False}, [], "no token counts"),
        ({"failure": "cut"}, [], "cut off"),
        ({"failure": "page"}, [], "OpenAI-compatible"),
        ({"failure": "redirect"}, [], "307"),
        ({"reply_tokens": 1}, [], "one piece"),
        ({"key": "secret"}, [], "--api-key"),
        ({}, ["--depth", 9000], "takes 8,192 tokens"),
        ({}, ["--max-tokens", 9000], "Lower --depth or --max-tokens"),
        ({}, ["--concurrency", "1,0"], "--concurrency"),
        ({}, ["--prompts", "poetry"], "poetry"),
        ({}, ["--extra", "[1]"], "JSON object"),
        ({}, ["--extra", '{"stream": false}'], "'stream'"),
        ({}, ["--api-key", "a\nb"], "HTTP header"),
    ],
)
def test_refusals(bench, server, setting, args, cause):
    vars(server).update(setting)
    assert cause in bench(server.url, *with_defaults(args, *QUICK), "--json", status=2)[0]["error"]


@pytest.mark.parametrize("form", ["ftp://127.0.0.1:{}", "http://127.0.0.1:{}x", "http://me:secret@127.0.0.1:{}"])
def test_bad_urls_are_not_echoed(bench, server, form):
    err = bench(form.format(server.server_port), status=2)[1]
    assert "URL" in err
    assert "secret" not in err


def test_a_port_where_nothing_listens(bench):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert url in bench(url, "--timeout", 1, status=2)[1]


def test_the_key_is_sent_and_never_shown(bench, server, tmp_path, monkeypatch):
    server.key = "sk-secret"
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    shown = "".join(bench(server.url, *QUICK, "--save", tmp_path / "run.json"))
    assert server.key not in shown + (tmp_path / "run.json").read_text()
    server.failure = "event"
    assert "engine \\x1b[2Jdied for Bearer ***" in bench(server.url, status=2)[1]


def test_a_saved_run_reads_back_and_sets_the_next_workload(bench, server, tmp_path):
    path = tmp_path / "run.json"
    first, _ = bench(server.url, *QUICK, "--depth", 100, "--extra", '{"seed": 1}', "--save", path, "--json")
    assert first == json.loads(path.read_text()) == bench(path, "--json")[0]
    comparison = bench(server.url, "--compare", path, "--json")[0]["comparison"]
    assert [(result["prompt"], result["depth"]) for result in comparison["results"]] == [("code", 100)]
    assert comparison["warnings"] == []
    assert (server.requests[-1]["max_tokens"], server.requests[-1]["seed"]) == (21, 1)
    assert "none of these cases" in bench(server.url, "--compare", path, "--depth", 0, status=2)[1]


@pytest.mark.parametrize(
    ("decode", "verdict"),
    [([59, 60, 61], "faster"), ([39, 40, 41], "slower"), ([40, 60, 80], "within noise"), ([60], "too few runs")],
)
def test_a_change_is_held_against_the_spread(bench, tmp_path, decode, verdict):
    args = saved(tmp_path / "b.json", decode, ttft=(0.2, 0.2)), "--compare", saved(tmp_path / "a.json", [49, 50, 51])
    (result,) = bench(*args, "--json")[0]["comparison"]["results"]
    assert result["decode_tok_s"]["verdict"] == verdict
    assert abs(result["decode_tok_s"]["change"]) == pytest.approx(0.2)
    assert result["ttft_s"]["verdict"] == "slower"
    assert verdict in bench(*args)[0]


def test_different_settings_are_pointed_out(bench, tmp_path):
    before, after = saved(tmp_path / "a.json", [1]), saved(tmp_path / "b.json", [1], max_tokens=64)
    report, err = bench(after, "--compare", before, "--json")
    assert report["comparison"]["warnings"] == ["The runs differ in --max-tokens: 21 before, 64 now."]
    assert "--max-tokens: 21 before, 64 now" in err


@pytest.mark.parametrize(
    ("old", "new"),
    [("{", ""), ("bench/1", "bench/2"), ('"samples"', '"x"'), ("50", "0"), ("50", "NaN"), ("21", '"21"')],
)
def test_a_damaged_run_is_refused_before_any_request(bench, server, tmp_path, old, new):
    path = saved(tmp_path / "run.json", [50])
    path.write_text(path.read_text().replace(old, new))
    assert "run.json is not a run" in bench(server.url, "--compare", path, status=2)[1]
    assert not server.requests


def test_saving_replaces_only_a_saved_run_and_only_by_force(bench, server, tmp_path):
    run, notes, link = saved(tmp_path / "run.json", [50]), tmp_path / "notes.json", tmp_path / "link.json"
    notes.write_text("{}")
    link.symlink_to(run)
    original = run.read_bytes()
    for cause, *args in [
        ("exists", run),
        ("not a saved run", notes, "--force"),
        ("is a link", link, "--force"),
        ("--compare reads", run, "--force", "--compare", link),
        ("Cannot write", tmp_path / "absent/run.json"),
    ]:
        assert cause in bench(server.url, "--save", *args, status=2)[1]
    assert (run.read_bytes(), notes.read_text(), server.requests) == (original, "{}", [])
    bench(server.url, *QUICK, "--save", run, "--force", "--label", "new")
    assert json.loads(run.read_text())["label"] == "new"
    assert set(tmp_path.iterdir()) == {run, notes, link}


def test_a_dry_run_sends_and_writes_nothing(bench, server, tmp_path):
    assert "Would send 18 requests" in bench(server.url, "--save", tmp_path / "run.json", "--dry-run")[0]
    assert not server.requests
    assert not any(tmp_path.iterdir())
