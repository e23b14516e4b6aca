"""Work in forked processes. Each case runs in a Python of its own, since pytest's may have other threads."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
from safetensors.numpy import save_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

IMPORTS = """
import json, os, signal, sys, threading, time
import ckpt_surgeon
from ckpt_surgeon.processes import in_processes
"""


def start(code, *arguments):
    command = [sys.executable, "-c", IMPORTS + dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def printed(code, *arguments):
    out, err = start(code, *arguments).communicate(timeout=120)
    assert not err
    return json.loads(out)


def test_results_come_in_order_from_other_processes_with_all_progress():
    code = """
        def work(item, advance):
            time.sleep(0.2 if item == 0 else 0)
            advance(item)
            advance(1)
            return item * item, os.getpid()

        amounts = []
        results = in_processes(work, range(20), 3, amounts.append)
        print(json.dumps([results, os.getpid(), sum(amounts), threading.active_count()]))
    """
    results, parent, amount, threads = printed(code)
    assert [square for square, _ in results] == [item * item for item in range(20)]
    assert parent not in {process for _, process in results}
    assert (amount, threads) == (210, 1)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("raise ckpt_surgeon.SurgeonError('A file changed.')", "A file changed."),
        ("open('/absent/shard')", "/absent/shard"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "A worker process was killed"),
        ("[][0]", "in work\nIndexError"),
    ],
)
def test_a_failure_stops_the_other_workers_and_keeps_its_message(failure, message):
    code = f"""
        def work(item, advance):
            if item == 1:
                {failure}
            while True:
                advance(0)
                time.sleep(0.01)

        try:
            in_processes(work, range(5), 2)
        except (ckpt_surgeon.SurgeonError, OSError, RuntimeError) as error:
            print(json.dumps(str(error)))
    """
    assert message in printed(code)


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_no_worker_outlives_its_parent(send, number):
    code = """
        def work(item, advance):
            os.write(1, b"started\\n")
            while True:
                advance(0)
                time.sleep(0.01)

        try:
            in_processes(work, range(3), 3)
        except KeyboardInterrupt:
            pass
    """
    process = start(code)
    assert [process.stdout.readline() for _ in range(3)] == ["started\n"] * 3
    send(process.pid, number)
    # The pipes end only when every process that inherited them has.
    assert process.communicate(timeout=120) == ("", "")


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("raise OSError(12, 'No memory')", "A worker process cannot start: No memory. Try fewer `jobs`."),
        ("pid = fork(); os.kill(os.getpid(), signal.SIGINT); time.sleep(0.05); return pid", ""),
    ],
)
def test_trouble_during_a_fork_leaves_no_worker(trouble, message):
    code = f"""
        def troubled_fork():
            {trouble}

        def first_fork():
            os.fork = troubled_fork
            return fork()

        fork, os.fork = os.fork, first_fork
        try:
            in_processes(lambda item, advance: time.sleep(600), range(2), 2)
        except (ckpt_surgeon.SurgeonError, KeyboardInterrupt) as error:
            try:
                os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                print(json.dumps(str(error)))
    """
    assert printed(code) == message


def test_diff_of_many_modules_is_the_same_in_processes_and_beside_another_thread(tmp_path):
    random = np.random.default_rng(0)
    names = [f"model.layers.0.mlp.experts.{expert}.up_proj.weight" for expert in range(1000)]
    tensors = {name: random.standard_normal((4, 8), np.float32) for name in names}
    save_file(tensors, tmp_path / "a.safetensors")
    save_file(tensors | {names[700]: tensors[names[700]] * 1.5}, tmp_path / "b.safetensors")
    code = """
        forks = []
        os.register_at_fork(before=lambda: forks.append(1))
        alone = ckpt_surgeon.diff(*sys.argv[1:], jobs=2), len(forks)
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        print(json.dumps([alone, (ckpt_surgeon.diff(*sys.argv[1:], jobs=2), len(forks))]))
    """
    (report, forks), (threaded_report, forks_by_then) = printed(
        code, tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    )
    assert forks == forks_by_then > 1
    assert report == threaded_report
    (changed,) = report["modules"]
    assert (changed["name"], changed["error"]) == (names[700].removesuffix(".weight"), pytest.approx(0.5))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """With enough experts for the writer to use processes."""
    folder = tmp_path_factory.mktemp("pair")
    code = "from synthetic import *; from dataclasses import replace\n"
    code += "write_pair(Path(sys.argv[1]), replace(SIZES['narrow'], experts=80, repeats=True))"
    scripts = Path(__file__).parents[1] / "scripts"
    subprocess.run([sys.executable, "-c", f"import sys; {code}", folder], cwd=scripts, check=True)
    return folder


ON_FOUR_CORES = """
        from ckpt_surgeon import system
        system.usable_cores = lambda: 4
        os.chdir(sys.argv[1])
        hybrid, forks = ckpt_surgeon.hybrid(ckpt_surgeon.open("int4"), ckpt_surgeon.open("fp8")), []
        os.register_at_fork(before=lambda: forks.append(1))
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_processes_write_the_bytes_of_one_thread(pair, tmp_path):
    code = """
        amounts = []
        ckpt_surgeon.save(hybrid, sys.argv[2], jobs=1)
        forks_for_one_job = len(forks)
        ckpt_surgeon.save(hybrid, sys.argv[3], progress=amounts.append)
        print(json.dumps([forks_for_one_job, len(forks), sum(amounts)]))
    """
    forks_for_one_job, forks, amount = printed(ON_FOUR_CORES + code, pair, tmp_path / "one", tmp_path / "many")
    shards = list((tmp_path / "many").glob("*.safetensors"))
    assert (forks_for_one_job, forks, amount) == (0, len(shards), sum(path.stat().st_size for path in shards))
    assert contents(tmp_path / "many") == contents(tmp_path / "one")


def test_a_users_function_stays_in_the_users_process(pair, tmp_path):
    code = """
        seen = []
        mapped = ckpt_surgeon.map_weights(hybrid, "lm-head", lambda rows: seen.append(1) or rows, name="look")
        quantized = ckpt_surgeon.quantize(mapped, "lm-head", "fp8-channel")
        seen.clear()
        ckpt_surgeon.save(quantized, sys.argv[2])
        print(json.dumps([len(forks), bool(seen)]))
    """
    assert printed(ON_FOUR_CORES + code, pair, tmp_path / "out") == [0, True]


def test_a_build_resumes_after_a_worker_was_killed(pair, tmp_path):
    code = """
        def kill_the_fourth():
            # It starts only when one of the first three has finished.
            if len(forks) == 4:
                os.kill(os.getpid(), signal.SIGKILL)

        os.register_at_fork(after_in_child=kill_the_fourth)
        try:
            ckpt_surgeon.save(hybrid, sys.argv[2], jobs=3)
        except ckpt_surgeon.SurgeonError as error:
            failure = str(error), os.path.exists(sys.argv[2])
        notes = ckpt_surgeon.save(hybrid, sys.argv[2], jobs=3)
        ckpt_surgeon.save(hybrid, sys.argv[3], jobs=1)
        print(json.dumps([*failure, notes]))
    """
    error, was_left, notes = printed(ON_FOUR_CORES + code, pair, tmp_path / "resumed", tmp_path / "whole")
    assert "A worker process was killed" in error and not was_left
    assert any("Resumed" in note for note in notes)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")
