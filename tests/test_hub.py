import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from random import Random

import numpy as np
import pytest
from huggingface_hub import close_session, constants
from huggingface_hub.utils import _http as library_http
from huggingface_hub.utils import httpx
from mock_hub import COMMIT, SIGNATURE, MockHub
from safetensors.numpy import save_file

import ckpt_surgeon
from ckpt_surgeon import build, system
from ckpt_surgeon.core.tensor import Stored, Tensor
from ckpt_surgeon.errors import SurgeonError, TransientError
from ckpt_surgeon.storage.hub import fetching as hub_spool
from ckpt_surgeon.storage.hub import fetching as hub_windows
from ckpt_surgeon.storage.hub import http as hub_http
from ckpt_surgeon.storage.hub import source as hub_listing
from ckpt_surgeon.storage.hub.source import HubFile, HubSource
from ckpt_surgeon.storage.read.local import LocalFile
from ckpt_surgeon.storage.read.opening import open_checkpoint

ID = "org/model"
TOKEN = "hf_secrettoken"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
KB, MB = 1 << 10, 1 << 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random, weight_map = tmp_path_factory.mktemp("repo"), np.random.default_rng(0), {}
    for name, layers in ((FIRST, range(32)), (SECOND, range(32, 34))):
        tensors = {f"model.layers.{n}.mlp.up_proj.weight": random.random((256, 256), np.float32) for n in layers}
        save_file(tensors, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "tokenizer #1.json").write_text("{}")
    (folder / "empty.txt").touch()
    return folder


@pytest.fixture(scope="module")
def content(folder):
    return (folder / FIRST).read_bytes()


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """The library reads its environment on import, so its constants are set too."""
    with MockHub({ID: folder}) as hub:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_OFFLINE"))]:
            monkeypatch.delenv(name)
        for name, value in hub.environment(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "HF_TOKEN_PATH": str(tmp_path / "home/token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DOWNLOAD_TIMEOUT": 600,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hub_http, "PAUSES", (0, 0, 0))
        monkeypatch.chdir(tmp_path)
        yield hub
    close_session()


@pytest.fixture
def file(hub):
    """With its redirect already known."""
    file = HubSource(ID).files[FIRST]
    file.read(0, 1)
    hub.requests.clear()
    return file


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def stretch(file, offset, count):
    return Tensor("U8", (count,), Stored(file, offset))


def put_in_cache(hub, names, commit=COMMIT, repo=ID, links=True):
    root = hub_cache(repo)
    for part in ("blobs", "refs", f"snapshots/{commit}"):
        (root / part).mkdir(parents=True, exist_ok=True)
    (root / "refs/main").write_text(commit)
    for entry in hub.listing(repo):
        if entry["path"] in names:
            blob, path = entry.get("lfs", entry)["oid"], root / "snapshots" / commit / entry["path"]
            shutil.copy(hub.repos[repo] / entry["path"], root / "blobs" / blob if links else path)
            if links:
                path.symlink_to(f"../../blobs/{blob}")
    return root


def hub_cache(repo):
    return Path(constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))


def refusal(label, kind=SurgeonError):
    with pytest.raises(kind) as caught:
        open_checkpoint(label)
    message = str(caught.value)
    assert "\n" not in message and TOKEN not in message and SIGNATURE not in message
    return message


def fetchers_end():
    threads = [thread for thread in threading.enumerate() if thread.name == "hub-spool"]
    for thread in threads:
        thread.join(60)
    return not any(thread.is_alive() for thread in threads)


# Opening


@pytest.mark.parametrize("redirects", [True, False])
def test_opening_reads_headers_and_json_only(hub, folder, tmp_path, redirects):
    hub.redirects = redirects
    remote, local = open_checkpoint(ID), open_checkpoint(folder)
    assert len(hub.requests) == 2 + 4 * (1 + redirects)
    assert hub.sent < 150 * KB
    assert remote.config == local.config and list(remote.tensors) == list(local.tensors)
    assert all(np.array_equal(tensor.rows(), local.tensors[name].rows()) for name, tensor in remote.tensors.items())
    assert not (tmp_path / "home").exists()


def test_fit_and_speed_are_known_from_the_headers(hub, folder, cli):
    remote, local = cli("inspect", ID, folder, "--gpu", "rtx4090", "--json", status=0).json["sources"]
    assert hub.sent < 150 * KB and remote["tokens_per_second"]
    assert all(remote[key] == local[key] for key in ("fits", "longest_context", "tokens_per_second"))


def test_files_are_described(hub, folder, content):
    hub.page_size = 2
    source = HubSource(ID)
    assert (source.name, source.hub_id, source.commit, source.path) == (ID, ID, COMMIT, None)
    assert {name: file.size for name, file in source.files.items()} == {
        path.name: path.stat().st_size for path in folder.iterdir()
    }
    assert source.files[FIRST].sha256 == sha256(content).hexdigest()
    assert source.files["config.json"].sha256 is None
    assert {request.server for request in hub.requests} == {"hub"}
    assert source.files["tokenizer #1.json"].read(0, 2).tobytes() == b"{}"
    assert source.files["empty.txt"].read(0, 0).tobytes() == b""


@pytest.mark.parametrize("revision", ["main", "refs/pr/1", COMMIT])
def test_the_commit_is_pinned_once(hub, revision):
    hub.redirects = False
    file = HubSource(f"{ID}@{revision}").files[FIRST]
    hub.commit = "1" * 40
    file.read(0, 8)
    assert f"/resolve/{COMMIT}/" in hub.requests[-1].path
    assert HubSource(ID).files[FIRST].stamp != file.stamp


def test_names_that_lead_elsewhere_are_no_files(hub, folder):
    names = ["../x", "/x", "/etc/x", "licenses/../../x", "licenses/..", "..", "", "a//b", "a\0b", "\x1b[2J", "\ud800"]
    hub.extra_entries = [{"type": "file", "path": name, "size": 1, "oid": "../refs/main"} for name in names]
    hub.extra_entries.append({"type": "file", "path": "licenses/a", "size": 40, "oid": "../refs/main"})
    put_in_cache(hub, [])
    files = HubSource(ID).files
    assert files.keys() == {"licenses/a", *(path.name for path in folder.iterdir())}
    assert isinstance(files["licenses/a"], HubFile)


@pytest.mark.parametrize("reply", [b"<html>", b"[]", b"{}", b'{"sha": "../x"}', b'{"sha": 1}', b"[" * 100_000])
def test_a_foreign_reply_is_refused(hub, reply):
    hub.reply = reply
    assert "Check HF_ENDPOINT" in refusal(ID)


@pytest.mark.parametrize("entry", [{"path": "a", "size": -1}, {"path": "a", "size": None}, {"path": 1, "size": 1}, {}])
def test_a_malformed_listing_is_refused(hub, entry):
    hub.extra_entries = [{"type": "file"} | entry]
    assert "did not come from the Hub's API" in refusal(ID)


def test_an_endless_listing_is_refused(hub, monkeypatch):
    hub.page_size = 0
    monkeypatch.setattr(hub_listing, "_PAGES", 3)
    assert "limit of 3 pages" in refusal(ID)


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("org/modle", "org/modle is neither a folder nor a model on the Hub"),
        ("org/model@v2", "has no branch, tag or commit 'v2'"),
        ("org/model@../x", "cannot be a branch"),
        ("org/mo--del", "nor a valid Hub id"),
        ("models/qwne", "no such file or folder. Did you mean 'qwen'? The Hub has no such model either."),
        ("./org/model", "no such file or folder"),
    ],
)
def test_each_mistake_has_its_message(hub, tmp_path, label, words):
    (tmp_path / "models/qwen").mkdir(parents=True)
    assert words in refusal(label)


@pytest.mark.parametrize(
    ("label", "status", "words"),
    [
        (ID, 404, "nor a model on the Hub"),
        (f"{ID}@v2", 404, "or its revision 'v2'"),
        (ID, 403, "refuses it (HTTP 403)"),
    ],
)
def test_a_mirror_that_gives_no_reason_is_not_retried(hub, label, status, words):
    hub.api_faults = [status]
    assert words in refusal(label)


@pytest.mark.parametrize("endpoint", ["mirror", "ftp://127.0.0.1", "http://127.0.0.1:port"])
def test_a_malformed_endpoint_is_refused(hub, monkeypatch, endpoint):
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    assert refusal(ID).endswith("HF_ENDPOINT is not an http or https address.")


# The token


@pytest.mark.parametrize(("lock", "words"), [("gated", "is gated"), ("private", "For a private model, log in")])
def test_a_token_opens_a_model_and_stays_at_the_hub(hub, monkeypatch, lock, words):
    hub.token, hub.page_size = TOKEN, 2
    setattr(hub, lock, True)
    assert words in refusal(ID)
    hub.requests.clear()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    next(iter(open_checkpoint(ID).tensors.values())).rows()
    assert {(r.server, r.authorization) for r in hub.requests} == {("hub", f"Bearer {TOKEN}"), ("store", None)}


@pytest.mark.parametrize(("token", "words"), [(TOKEN, "rejects your token"), (TOKEN + "\u201d", "holds characters")])
def test_a_bad_token_is_named_and_not_shown(hub, monkeypatch, token, words):
    hub.token = "hf_other"
    monkeypatch.setenv("HF_TOKEN", token)
    assert words in refusal(ID)


@pytest.mark.parametrize("is_the_hub", [True, False])
def test_a_mirror_that_redirects_keeps_the_token_only_for_the_hub(hub, folder, monkeypatch, is_the_hub):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with MockHub({ID: folder}) as upstream:
        upstream.token, upstream.private, hub.upstream = TOKEN, True, upstream.url
        monkeypatch.setattr(hub_http, "HUB_ADDRESSES", (upstream.url,) if is_the_hub else ())
        if is_the_hub:
            next(iter(open_checkpoint(ID).tensors.values())).rows()
        else:
            assert "HTTP 401" in refusal(ID)
    expected = {("hub", f"Bearer {TOKEN}"), ("store", None)} if is_the_hub else {("hub", None)}
    assert {(request.server, request.authorization) for request in upstream.requests} == expected


@pytest.mark.parametrize(
    ("target", "gets_token"),
    [
        ("https://mirror.invalid:443/b", True),
        ("https://huggingface.co/b", True),
        ("https://hf.co/b", True),
        ("https://hub-ci.huggingface.co/b", True),
        ("https://cdn.huggingface.co/b", False),
        ("https://huggingface.co.invalid/b", False),
        ("http://huggingface.co/b", False),
        ("http://mirror.invalid/b", False),
        ("https://mirror.invalid:8443/b", False),
    ],
)
def test_the_rule_for_the_token_is_the_librarys(target, gets_token):
    """Compares addresses only. No request is made."""
    endpoint = "https://mirror.invalid"
    assert hub_http.may_get_token(httpx.URL(target), httpx.URL(endpoint)) == gets_token
    assert library_http._is_same_or_hub_host(endpoint, target) == gets_token


def test_a_plain_http_mirror_may_move_the_token_to_https():
    assert hub_http.may_get_token(httpx.URL("https://mirror.invalid/b"), httpx.URL("http://mirror.invalid"))


# The environment


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("HF_HUB_DOWNLOAD_TIMEOUT", "2.5", "whole number"),
        ("HF_HUB_ETAG_TIMEOUT", "", "whole number"),
        ("HF_ENDPOINT", "http://[", "not an http"),
        ("HF_ENDPOINT", "http://127.0.0.1:99999", "not an http"),
    ],
)
def test_a_setting_that_the_library_cannot_be_imported_with_is_named(hub, name, value, words):
    command = [sys.executable, "-m", "ckpt_surgeon", "inspect", ID]
    result = subprocess.run(command, env=os.environ | {name: value}, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and name in line and words in line and not hub.requests


@pytest.mark.parametrize("seconds", [-1, 2**31 - 1, 10**20])
def test_a_timeout_that_means_none_is_accepted(hub, monkeypatch, seconds):
    for name in ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"):
        monkeypatch.setenv(name, str(seconds))
        monkeypatch.setattr(constants, name, seconds)
    assert len(open_checkpoint(ID).tensors) == 34


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("all_proxy", "socks5://{address}", "pip install socksio"),
        ("all_proxy", "socks4://{address}", "ALL_PROXY"),
        ("https_proxy", "http://127.0.0.1:port", "HTTPS_PROXY"),
        ("SSL_CERT_FILE", "absent.pem", "SSL_CERT_FILE"),
    ],
)
def test_an_unusable_proxy_or_certificate_is_named_and_the_cache_stands_in(hub, monkeypatch, name, value, words):
    close_session()
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv(name, value.format(address=hub.url.removeprefix("http://")))
    assert words in refusal(ID)
    put_in_cache(hub, [FIRST, SECOND, INDEX, "config.json"])
    assert len(open_checkpoint(ID).tensors) == 34


def test_a_token_file_that_cannot_be_read_is_named(hub, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text(TOKEN, encoding="utf-16")
    assert "token cannot be read" in refusal(ID)


@pytest.mark.parametrize("offline", [True, False])
def test_a_mistyped_path_is_not_only_a_failure_of_the_hub(hub, monkeypatch, offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    hub.api_faults = [503] * 100
    message = refusal(ID)
    assert message.startswith(f"{ID}: no such file or folder.") and ("offline" if offline else "HTTP 503") in message


# The cache


def test_cached_files_are_not_fetched(hub, content):
    put_in_cache(hub, [FIRST, "config.json"])
    files = open_checkpoint(ID).base.source.files
    assert not any(request.path.endswith((FIRST, "config.json")) for request in hub.requests)
    assert files[FIRST].read(0, len(content)).tobytes() == content
    assert isinstance(files[SECOND], HubFile)


def test_a_blob_of_an_older_commit_is_used_and_its_ref_is_kept(hub, content):
    root = put_in_cache(hub, [FIRST], commit="1" * 40)
    source = HubSource(ID)
    assert isinstance(source.files[FIRST], LocalFile) and source.files[FIRST].sha256 == sha256(content).hexdigest()
    assert (source.commit, (root / "refs/main").read_text()) == (COMMIT, "1" * 40)


def test_a_cached_file_of_another_size_is_passed_over(hub):
    os.truncate(put_in_cache(hub, [FIRST]) / "snapshots" / COMMIT / FIRST, 100)
    assert isinstance(HubSource(ID).files[FIRST], HubFile)


def test_a_cached_file_that_changes_is_noticed(hub):
    root = put_in_cache(hub, [FIRST])
    source = HubSource(ID)
    source.confirm_unchanged()
    os.truncate(root / "snapshots" / COMMIT / FIRST, 100)
    with pytest.raises(SurgeonError, match="changed while"):
        source.confirm_unchanged()


@pytest.mark.parametrize("label", [ID, f"{ID}@{COMMIT}"])
def test_offline_mode_works_from_the_cache(hub, monkeypatch, label):
    put_in_cache(hub, [FIRST, SECOND, INDEX, "config.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = open_checkpoint(label)
    assert (len(checkpoint.tensors), checkpoint.base.source.commit, hub.requests) == (34, COMMIT, [])


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (None, "has no revision 'main'"),
        ([FIRST, INDEX, "config.json"], f"lacks {SECOND}."),
        ([FIRST, SECOND, INDEX], "lacks config.json."),
        (["config.json"], "lacks the weights."),
    ],
)
def test_offline_mode_says_what_is_missing(hub, monkeypatch, names, words):
    if names:
        put_in_cache(hub, names)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    message = refusal(ID)
    assert "offline mode is on" in message and words in message and not hub.requests


def test_offline_mode_warns_of_other_files_that_the_cache_knows_to_be_absent(hub, monkeypatch, caplog):
    root = put_in_cache(hub, [FIRST, SECOND, INDEX, "config.json"])
    files = {entry["path"]: {"size": entry["size"], "blob_id": entry["oid"]} for entry in hub.listing(ID)}
    (root / "trees").mkdir()
    (root / f"trees/{COMMIT}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    open_checkpoint(ID)
    assert "empty.txt, tokenizer #1.json" in caplog.text


def test_the_cache_stands_in_for_a_hub_that_is_down(hub, caplog):
    hub.api_faults = [503] * 100
    assert "HTTP 503" in refusal(ID, TransientError)
    put_in_cache(hub, [FIRST, SECOND, INDEX, "config.json"])
    assert len(open_checkpoint(ID).tensors) == 34
    assert "Using the cached commit c0ffee0" in caplog.text


# Faults


def test_a_lookup_is_retried(hub):
    hub.api_faults = [502, 429]
    assert HubSource(ID).commit == COMMIT


@pytest.mark.parametrize("fault", [403, 408, 429, 500, 503, "whole", "shifted", "resized", "short", "cut"])
def test_a_fault_is_survived(hub, file, content, fault):
    hub.faults = [fault] * 2
    assert file.read(MB, MB).tobytes() == content[MB : 2 * MB]
    assert not hub.faults


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_body_goes_on_where_it_stopped_while_it_makes_progress(hub, file, content, monkeypatch, fault):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1 if fault == "stall" else 600)
    hub.faults = [fault] * 5
    assert file.read(MB, MB).tobytes() == content[MB : 2 * MB]
    assert hub.requests[-1].range == f"bytes={2 * MB - MB // 32}-{2 * MB - 1}"


def test_a_whole_file_needs_no_range_until_it_is_cut(hub, content):
    hub.faults = ["cut"]
    assert HubSource(ID).files[FIRST].read(0, len(content)).tobytes() == content
    ranges = [request.range for request in hub.requests if request.server == "store"]
    assert ranges == [None, f"bytes={len(content) // 2}-{len(content) - 1}"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (500, "HTTP 500"),
        (403, "HTTP 403"),
        (429, "too many requests"),
        ((429, {"Retry-After": 86400}), "for another 86400 s"),
        ("whole", "ignores byte ranges"),
        ("shifted", "another byte range"),
        ("long", "sent more"),
        ("loop", "redirects never end"),
        ((302, {"Location": "ftp://127.0.0.1/"}), "UnsupportedProtocol"),
        ("silent", "no data came"),
    ],
)
def test_a_lasting_fault_is_transient_and_shows_no_secret(hub, file, content, monkeypatch, fault, words):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1 if fault == "silent" else 600)
    hub.faults = [fault] * 100
    with pytest.raises(TransientError, match=words) as caught:
        file.read(MB, MB)
    assert FIRST in str(caught.value) and SIGNATURE not in str(caught.value)
    hub.faults = []
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 600)
    assert file.read(MB, MB).tobytes() == content[MB : 2 * MB]


def test_a_page_in_place_of_a_whole_file_is_refused(hub, content):
    hub.faults = [(200, {}, b"<html>")] * 100
    with pytest.raises(TransientError, match="listed size"):
        HubSource(ID).files[FIRST].read(0, len(content))


@pytest.mark.parametrize("headers", [{"Retry-After": 200}, {"RateLimit": '"resolvers";r=0;t=199'}])
def test_a_requested_pause_holds_back_other_requests_too(hub, file, caplog, headers):
    class Unwaited(threading.Event):
        def wait(self, seconds):
            pauses.append(seconds)

    pauses, hub.faults = [], [(429, headers)]
    for _ in range(2):
        file.fill(np.empty(8, np.uint8), 0, Unwaited())
    assert [100 < pause <= 200 for pause in pauses] == [False, True, True]
    assert caplog.text.count("pause of 200 s") == 1


def test_a_redirect_is_remembered_until_it_expires(hub, file, content):
    file.read(MB, 8)
    hub.epoch += 1
    assert file.read(2 * MB, 8).tobytes() == content[2 * MB : 2 * MB + 8]
    file.read(3 * MB, 8)
    assert [request.server for request in hub.requests] == ["store", "store", "hub", "store", "store"]


# Reads that were not announced


def test_samples_are_not_inflated(hub, file):
    for offset in range(MB, 8 * MB, MB):
        file.read(offset, 200 * KB)
    assert (len(hub.requests), hub.sent) == (7, 7 * 200 * KB)


@pytest.mark.parametrize("largest", [MB, 16 * MB])
def test_a_scan_takes_few_requests_and_each_byte_once(hub, file, content, monkeypatch, largest):
    monkeypatch.setattr(hub_windows, "LARGEST", largest)
    monkeypatch.setattr(hub_windows, "KEPT_BYTES", 3 * largest)
    steps = range(0, len(content), 5000)
    assert b"".join(file.read(at, min(5000, len(content) - at)).tobytes() for at in steps) == content
    assert len(hub.requests) <= 13 and hub.sent == len(content) - hub_windows.SMALLEST
    assert sum(len(window.data) for window in file.source.windows._windows) <= 3 * largest


def test_many_scans_at_once_do_not_push_each_other_out(hub, tmp_path, content, monkeypatch):
    for name, value in {"SMALLEST": KB, "_STREAM_BYTES": 64 * KB, "LARGEST": 256 * KB, "KEPT_BYTES": 2 * MB}.items():
        monkeypatch.setattr(hub_windows, name, value)
    hub.repos[ID] = tmp_path
    for number in range(12):
        (tmp_path / str(number)).write_bytes(content[:MB])
    files = HubSource(ID).files.values()
    for at in range(0, MB, 32 * KB):
        assert all(file.read(at, 32 * KB).tobytes() == content[at : at + 32 * KB] for file in files)
    assert hub.sent < 12 * MB * 1.05


def test_threads_read_anywhere(file, content, monkeypatch):
    monkeypatch.setattr(hub_windows, "LARGEST", 256 * KB)
    monkeypatch.setattr(hub_windows, "KEPT_BYTES", MB)
    random = Random(0)
    spans = [(random.randrange(len(content) - 300 * KB), random.randrange(300 * KB)) for _ in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda s: file.read(*s).tobytes() == content[s[0] : sum(s)], spans))


# Reads that were announced


def test_pieces_are_merged_cut_and_ordered_by_first_use():
    ranges = [("b", 0, 40 * MB), ("a", 50 * MB, 51 * MB), ("a", 20, 30), ("a", 0, 10), ("a", 5, 8), ("c", 7, 7)]
    assert [(piece.file, piece.start, piece.stop) for piece in hub_spool.plan_pieces(ranges)] == [
        ("b", 0, 16 * MB),
        ("b", 16 * MB, 32 * MB),
        ("b", 32 * MB, 40 * MB),
        ("a", 50 * MB, 51 * MB),
        ("a", 0, 30),
    ]


@pytest.mark.parametrize("seed", range(4))
def test_announced_bytes_come_once_in_any_order(hub, file, content, scratch, monkeypatch, seed):
    monkeypatch.setattr(hub_spool, "PIECE_BYTES", 300_001 if seed % 2 else 3 * MB)
    monkeypatch.setattr(hub_spool, "AHEAD", 2)
    random = Random(seed)
    spans = [(random.randrange(7 * MB), random.choice([0, 1, 5000, 900_000])) for _ in range(30)]
    with file.source.fetching([stretch(file, *span) for span in spans], scratch):
        for offset, count in random.sample(spans * 2, 60):
            assert file.read(offset, count).tobytes() == content[offset : offset + count]
        assert not any(scratch.iterdir())
    fetched = sorted(tuple(map(int, request.range[6:].split("-"))) for request in hub.requests)
    assert all(one[1] < other[0] for one, other in pairwise(fetched))
    assert fetchers_end()


def test_neighbours_share_a_request_and_other_reads_still_work(hub, file, folder, content, scratch):
    local = LocalFile(FIRST, folder / FIRST, (folder / FIRST).stat())
    foreign = [stretch(local, 0, MB), stretch(HubSource(ID).files[FIRST], 6 * MB, MB)]
    hub.requests.clear()
    with file.source.fetching([*foreign, *(stretch(file, MB + n * KB, 1000) for n in range(1000))], scratch):
        file.read(MB, 1000)
        assert [request.range for request in hub.requests] == [f"bytes={MB}-{MB + 999 * KB + 999}"]
        assert file.read(MB, 2 * MB).tobytes() == content[MB : 3 * MB]


def test_read_ahead_is_bounded(hub, file, scratch, monkeypatch):
    monkeypatch.setattr(hub_spool, "PIECE_BYTES", 64 * KB)
    monkeypatch.setattr(hub_spool, "AHEAD", 3)
    with file.source.fetching([stretch(file, 0, 8 * MB)], scratch):
        for _ in range(20):
            file.read(0, 8)
            file.source.client.page("revision/main")
    assert fetchers_end()
    assert 1 <= sum(request.server == "store" for request in hub.requests) <= 3


def test_a_failed_fetch_reaches_the_reader(hub, file, scratch):
    hub.faults = [500] * 100
    with pytest.raises(TransientError, match="HTTP 500"), file.source.fetching([stretch(file, MB, MB)], scratch):
        file.read(MB, 8)
    assert fetchers_end()


def test_a_full_disk_is_reported_with_its_folder(file, scratch, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(system, "write_all", full)
    with pytest.raises(OSError) as caught, file.source.fetching([stretch(file, MB, MB)], scratch):
        file.read(MB, 8)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(scratch))


def test_a_failed_shard_frees_the_one_that_waits(hub, file, scratch):
    def waiting():
        with file.source.fetching([stretch(file, MB, MB)], scratch):
            file.read(MB, 8)

    hub.faults = ["stall"]
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(waiting)
        assert hub.stalled.wait(60)
        with pytest.raises(SurgeonError) as caught, file.source.fetching([stretch(file, 0, 8)], scratch):
            raise SurgeonError("A weight is not finite.")
        assert other.exception(60) is caught.value


_WRITING = f"""
from pathlib import Path
from ckpt_surgeon import workers
from ckpt_surgeon.storage.read import opening
from ckpt_surgeon.storage.write import plan
from ckpt_surgeon.storage.write import stream
inventory = opening.take_inventory("{ID}")
def work(name, advance):
    content = [plan.whole_file(inventory.source.files[name])]
    with stream.fetching([inventory], content, Path()):
        stream.write_stream(Path(name), b"", content, advance)
workers.in_parallel(work, ["{FIRST}"], 2, None)
"""


@pytest.mark.parametrize("faults", [["silent"], [None, None, "stall"]], ids=["opening", "writing"])
def test_ctrl_c_does_not_wait_for_a_silent_server(hub, monkeypatch, faults):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "600")
    hub.faults = list(faults)
    with subprocess.Popen([sys.executable, "-c", _WRITING], stderr=subprocess.PIPE) as process:
        try:
            assert hub.stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=120)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            process.kill()


# Builds


def weights_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def without_a_layer(source):
    return ckpt_surgeon.drop(open_checkpoint(source), "model.layers.33.*")


def test_a_build_equals_a_local_one_and_records_the_commit_only(hub, folder, tmp_path, monkeypatch):
    hub.token, hub.private = TOKEN, True
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    ckpt_surgeon.save(without_a_layer(folder), "local")
    assert not any("hash" in remark for remark in ckpt_surgeon.save(without_a_layer(ID), "remote"))
    assert weights_in(tmp_path / "remote") == weights_in(tmp_path / "local") != {}
    assert (tmp_path / "remote/tokenizer #1.json").read_text() == "{}"
    manifest = (tmp_path / "remote/provenance.json").read_text()
    assert f"pkg:huggingface/{ID}@{COMMIT}" in manifest
    assert not any(secret in manifest for secret in (TOKEN, SIGNATURE, "127.0.0.1"))
    assert {path.name for path in tmp_path.iterdir()} == {"local", "remote"}


def test_the_plan_counts_the_bytes_that_are_not_cached(hub, out):
    put_in_cache(hub, [FIRST])
    plan, _ = build.build(without_a_layer(ID), out, dry_run=True)
    assert sum(plan.remote_bytes.values()) == 256 * KB


def test_a_lost_connection_keeps_the_finished_shards(hub, folder, tmp_path):
    checkpoint = without_a_layer(ID)
    hub.faults = [None] + [503] * 100
    with pytest.raises(TransientError):
        ckpt_surgeon.save(checkpoint, "out", jobs=1)
    assert not (tmp_path / "out").exists()
    hub.faults, hub.requests = [], []
    assert any("Resumed: 1 of 2" in remark for remark in ckpt_surgeon.save(without_a_layer(ID), "out"))
    assert hub.sent < MB
    ckpt_surgeon.save(without_a_layer(folder), "local")
    assert weights_in(tmp_path / "out") == weights_in(tmp_path / "local")


@pytest.mark.parametrize("links", [True, False])
def test_an_output_is_never_linked_to_the_cache(hub, tmp_path, content, links):
    put_in_cache(hub, [FIRST], links=links)
    ckpt_surgeon.save(without_a_layer(ID), "out", link=True)
    assert (tmp_path / "out" / FIRST).read_bytes() == content
    assert (tmp_path / "out" / FIRST).stat().st_nlink == 1


def test_a_hybrid_of_two_hub_models_equals_a_local_one(hub, tmp_path):
    subprocess.run([sys.executable, Path(__file__).parents[1] / "scripts/synthetic.py", tmp_path], check=True)
    for name in ("int4", "fp8"):
        hub.repos[f"org/{name}"] = tmp_path / name
    hub.faults = [None, 503, None, "cut", None, 429]
    for prefix, output in (("", "local"), ("org/", "remote")):
        sources = open_checkpoint(f"{prefix}int4"), open_checkpoint(f"{prefix}fp8")
        ckpt_surgeon.save(ckpt_surgeon.hybrid(*sources), output)
    assert weights_in(tmp_path / "remote") == weights_in(tmp_path / "local") != {}
