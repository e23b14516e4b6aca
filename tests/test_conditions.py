"""Everyday conditions: logs, links, odd paths, closed pipes, signals, mounts and network file systems."""

import errno
import fcntl
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import faults
import plain
import pytest
from plain import SHARDS, contents
from safetensors.numpy import save_file

import ckpt_surgeon as surgeon
from ckpt_surgeon import system
from ckpt_surgeon.storage.write import destination, stream
from ckpt_surgeon.storage.write.staging import Staging

SURGEON = [sys.executable, "-m", "ckpt_surgeon"]


@pytest.fixture
def source(tmp_path):
    return plain.write(tmp_path / "source")


@pytest.fixture
def command(source, out):
    return plain.quantize(source, out)


@pytest.fixture
def graft(made, copy):
    """A target without an MTP head, and the arguments that add one to it in place."""
    target = copy("gptq", mtp=False)
    return target, ["add-mtp", "--target", target, "--source", made("fp8"), "--jobs", 1]


def append(path):
    with path.open("a") as file:
        file.write("more\n")


def before_each_shard_is_accepted(monkeypatch, action):
    confirm = stream.confirm_readable
    monkeypatch.setattr(stream, "confirm_readable", lambda path: (action(), confirm(path)))


def kill_after_first_shard(command, out):
    for step in range(100):
        assert faults.run_with_fault(command, step, faults.kill) == faults.KILLED
        if any(path.stat().st_size for path in Staging(out).root.glob("done/*")):
            return


def refused_alike(cli, *command):
    dry_run = cli(*command, "--dry-run").error
    assert dry_run == cli(*command).error
    return dry_run


def failing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


def set_free_space(monkeypatch, count):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**12, 0, count))


# Other files in an input


@pytest.mark.parametrize("name", ["build.log", "notes.txt", "results.json", "optimizer.pt", "runs/events"])
@pytest.mark.parametrize("change", [append, Path.unlink])
def test_a_changing_file_that_is_no_part_of_the_model_is_left_behind(cli, source, out, name, change):
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).write_text("{}")
    checkpoint = surgeon.open(source)
    change(source / name)
    assert any(name in remark for remark in surgeon.save(checkpoint, out))
    assert not (out / name).exists() and name in (out / "provenance.json").read_text()
    cli("verify", out, status=0)


@pytest.mark.parametrize("name", [SHARDS[0], "config.json", plain.INDEX, "tokenizer.json", "chat_template.jinja"])
def test_a_changing_file_of_the_model_is_an_error(cli, command, source, out, monkeypatch, name):
    before_each_shard_is_accepted(monkeypatch, lambda: append(source / name))
    assert f"{name} changed" in cli(*command).error and not out.exists()


def test_a_graft_goes_on_beside_a_growing_log(cli, graft, monkeypatch):
    target, command = graft
    logs = [target / "build.log", target / "progress.txt"]
    for log in logs:
        append(log)
    before_each_shard_is_accepted(monkeypatch, lambda: [append(log) for log in logs])
    cli(*command, status=0)
    assert cli("verify", target, status=1).out == "surplus: progress.txt\n"


def test_links_are_carried_over_or_named(cli, command, source, tmp_path, out):
    (templates := tmp_path / "templates").mkdir()
    (templates / "tools.jinja").write_text("Tools")
    (source / "additional_chat_templates").symlink_to(templates)
    (source / "everything").symlink_to(tmp_path)
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.json").symlink_to("gone")
    (source / "loop").symlink_to("loop")
    os.mkfifo(source / "pipe")
    notes = cli(*command, status=0).err
    assert (out / "additional_chat_templates/tools.jinja").read_text() == "Tools"
    assert not any(path.is_symlink() for path in out.rglob("*"))
    for words in ("(a broken link): loop, tokenizer.json", "(a link to a folder): everything", "regular file): pipe"):
        assert words in notes
    assert "inside the input" in cli(*plain.quantize(source, templates / "out")).error


@pytest.mark.parametrize("name", [".DS_Store", "._config.json", "._model.safetensors", "Thumbs.db", "licenses/.nfs01a"])
def test_what_a_file_manager_leaves_stops_neither_verify_nor_force(cli, command, out, name):
    cli(*command, status=0)
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("x")
    cli("verify", out, status=0)
    cli(*command, "--force", status=0)


@pytest.mark.parametrize("name", ["extra.safetensors", ".hidden.safetensors", "pytorch_model.bin"])
def test_stray_weights_fail_verify(cli, command, out, name):
    cli(*command, status=0)
    (out / name).write_text("x")
    assert cli("verify", out, status=1).out == f"surplus: {name}\n"


# Paths


def test_the_home_folder_is_expanded_in_every_path(cli, source, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    cli(*plain.quantize("~/source", "~/first"), status=0)
    surgeon.save(surgeon.open("~/source"), "~/second")
    recipe = 'output = "~/third"\n[sources]\nbase = "~/source"\n[[pass]]\nname = "drop_mtp"\n'
    (tmp_path / "recipe.toml").write_text(recipe)
    cli("run", "~/recipe.toml", status=0)
    for name in ("first", "second", "third"):
        cli("verify", f"~/{name}", status=0)
    assert not any(Path.cwd().iterdir())


def test_the_home_of_an_unknown_user_is_a_plain_name(cli, source, tmp_path):
    recipe = 'output = "~nobody-such/out"\n[sources]\nbase = "~nobody-such/in"\n[[pass]]\nname = "drop_mtp"\n'
    (tmp_path / "recipe.toml").write_text(recipe)
    assert "no such file" in cli("run", tmp_path / "recipe.toml").error
    shutil.copytree(source, tmp_path / "~nobody-such/in")
    cli("run", tmp_path / "recipe.toml", status=0)
    cli("verify", tmp_path / "~nobody-such/out", status=0)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("file/out", "is not a folder"),
        ("file/a/b", "is not a folder"),
        ("loop/out", "leads back to itself"),
        ("loop", "is a link"),
        ("x" * 250, "too long"),
        ("new/" + "x" * 300 + "/out", "too long"),
        ("absent/../mine", "no manifest"),
        ("file/../mine", "no manifest"),
    ],
    ids=lambda text: text[:16],
)
def test_an_impossible_output_is_refused_by_a_dry_run_too(cli, source, tmp_path, name, words):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    assert words in refused_alike(cli, *plain.quantize(source, tmp_path / name), "--force")
    with pytest.raises(surgeon.SurgeonError, match=words):
        surgeon.save(surgeon.open(source), tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", ["loop", "loop/x", "x" * 300, "file/x", "dangling", "nul\0"], ids=lambda n: n[:8])
def test_no_command_has_a_traceback_for_a_bad_path(cli, source, tmp_path, out, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("gone")
    path = tmp_path / name
    for command in (
        *([single, path] for single in ("inspect", "check", "verify", "run", "audit-sigma")),
        ["diff", source, path],
        ["repair", path, "-o", out],
        ["hybrid", "--int4", path, "-o", out],
        ["add-mtp", "--target", path],
        ["add-mtp", "--target", source, "--source", path],
        ["audit-sigma", source, "--match", "mlp", "--plot", path / "a.png"],
    ):
        assert cli(*command).error
    with pytest.raises(surgeon.SurgeonError):
        surgeon.open(path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8_work(cli, source, tmp_path):
    odd, out = source.rename(tmp_path / "caf\udce9"), tmp_path / "sortie-\udce9"
    (odd / "not\udce9s.txt").write_text("x")
    cli(*plain.quantize(odd, out), status=0)
    cli("verify", out, status=0)
    cli("inspect", out, status=0)


def test_a_deleted_working_folder_does_not_matter(cli, command, tmp_path, monkeypatch):
    cli(*command, status=0)
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    cli(*command, "--force", status=0)


@pytest.mark.parametrize("backend", ["module://matplotlib_inline.backend_inline", "no-such-backend"])
def test_a_plot_ignores_the_backend_of_a_notebook(source, tmp_path, backend):
    pytest.importorskip("matplotlib")
    command = [*SURGEON, "audit-sigma", source, "--match", "mlp", "--plot=~/sigma.png"]
    subprocess.run(command, env=os.environ | {"MPLBACKEND": backend, "HOME": str(tmp_path)}, check=True)
    assert (tmp_path / "sigma.png").read_bytes().startswith(b"\x89PNG")


# Dry runs


def test_a_dry_run_sees_the_output_behind_a_killed_run(cli, command, out):
    cli(*command, status=0)
    kill_after_first_shard([*command, "--force"], out)
    assert "exists" in refused_alike(cli, *command)
    out.rename(Staging(out).old)  # as if killed between the two renames
    assert "exists" in cli(*command, "--dry-run").error and not out.exists()
    assert "exists" in cli(*command).error and out.exists()


def test_a_dry_run_sees_what_is_wrong_with_the_staging_folder(cli, command, out):
    root = Staging(out).root
    with Staging(out).held():
        assert "Another run" in refused_alike(cli, *command)
    root.touch()
    assert "not a folder" in refused_alike(cli, *command)
    root.unlink()
    (root / "mine").mkdir(parents=True)
    assert "no build left there" in refused_alike(cli, *command)


def test_finished_shards_need_no_more_space(cli, command, out, monkeypatch):
    needed = cli(*command, "--dry-run", "--json", status=0).json["bytes"]
    kill_after_first_shard(command, out)
    set_free_space(monkeypatch, 1000)
    assert "disk space" in refused_alike(cli, *command)
    set_free_space(monkeypatch, needed - 1000)
    cli(*command, "--dry-run", status=0)
    cli(*command, status=0)


def test_a_dry_run_of_a_graft_checks_the_space_and_the_permission(cli, graft, monkeypatch):
    target, command = graft
    before = contents(target)
    set_free_space(monkeypatch, 1000)
    assert "disk space" in refused_alike(cli, *command)
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    assert "cannot be written to" in refused_alike(cli, *command) and contents(target) == before


# Resuming and replacing


def test_a_damaged_shard_is_not_resumed(cli, command, source, tmp_path, out):
    kill_after_first_shard(command, out)
    (shard,) = Staging(out).new.iterdir()
    status = shard.stat()
    with shard.open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    notes = cli(*command, status=0).err
    assert "Resumed" not in notes and f"damaged: {shard.name}" in notes
    cli(*plain.quantize(source, tmp_path / "fresh"), status=0)
    assert contents(out) == contents(tmp_path / "fresh")


@dataclass(frozen=True)
class Scale:
    """Its repr is the same whatever it multiplies by."""

    factor = 2

    def __call__(self, rows):
        return rows * self.factor


def test_a_shard_that_ran_a_users_function_is_not_resumed(source, tmp_path, out, monkeypatch):
    def scaled():
        return surgeon.map_weights(surgeon.open(source), "mlp", Scale(), name="scale")

    def fail_after_two_shards(_):
        if len(Staging(out).finished_names()) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        surgeon.save(scaled(), out, jobs=1, progress=fail_after_two_shards)
    assert len(Staging(out).finished_names()) == 2
    monkeypatch.setattr(Scale, "factor", 4)
    surgeon.save(scaled(), out, jobs=1)
    before = surgeon.open(source).tensors
    assert all((tensor.numpy() == 4 * before[name].numpy()).all() for name, tensor in surgeon.open(out).tensors.items())


def test_force_names_edited_files_and_keeps_the_small_ones(cli, command, tmp_path, out, monkeypatch):
    monkeypatch.setattr(destination, "SMALL_FILE_BYTES", 10_000)
    cli(*command, status=0)
    wanted = contents(out)
    assert "changed after" not in cli(*command, "--force", status=0).err and not list(tmp_path.glob("out.*"))
    for text, copies in (("Howdy", "out.edited"), ("Salut", "out.edited-2")):
        (out / "chat_template.jinja").write_text(text)
        (out / SHARDS[0]).write_bytes((out / SHARDS[0]).read_bytes()[:-1] + b"?")
        os.utime(out / SHARDS[0], (1, 1))
        for flags in (["--dry-run"], []):
            assert not (tmp_path / copies).exists()
            notes = " ".join(cli(*command, "--force", "--json", *flags, status=0).json["notes"])
            assert "chat_template.jinja was changed" in notes and f"{SHARDS[0]} was changed" in notes
        assert copies in notes and contents(out) == wanted
        assert [path.read_text() for path in (tmp_path / copies).iterdir()] == [text]
    assert (tmp_path / "out.edited/chat_template.jinja").read_text() == "Howdy"


def test_force_keeps_a_sealed_file_of_any_size(cli, command, tmp_path, out, monkeypatch):
    monkeypatch.setattr(destination, "SMALL_FILE_BYTES", 10_000)
    cli(*command, status=0)
    (out / "samples.txt").write_text("mine" * 10_000)
    cli("seal", out, status=0)
    assert "No copy" not in cli(*command, "--force", status=0).err
    assert (tmp_path / "out.edited/samples.txt").read_text() == "mine" * 10_000


def test_a_graft_does_not_hide_edits_from_force(cli, made, tmp_path, out):
    headless = surgeon.drop_mtp(surgeon.open(made("bf16")))
    surgeon.save(headless, out)
    (out / "NOTES.md").write_text("Mine.")
    cli("seal", out, status=0)
    (out / "config.json").write_text(json.dumps(headless.config | {"my_setting": 1}))
    cli("add-mtp", "--target", out, "--source", made("bf16"), status=0)
    surgeon.save(headless, out, force=True)
    kept = tmp_path / "out.edited"
    assert sorted(contents(kept)) == ["NOTES.md", "config.json"] and "my_setting" in (kept / "config.json").read_text()


def test_force_never_deletes_a_users_file_that_a_graft_copied_the_head_from(cli, made, out):
    whole = surgeon.open(made("bf16"))
    headless = surgeon.drop_mtp(whole)
    surgeon.save(headless, out)
    # With a tensor of the trunk in it, the file stays outside the index.
    names = [name for name in whole.tensors if name.startswith("mtp.") or name == "lm_head.weight"]
    save_file({name: whole.tensors[name].numpy() for name in names}, out / "mine.safetensors")
    cli("add-mtp", "--target", out, status=0)
    with pytest.raises(surgeon.SurgeonError, match="a model of yours"):
        surgeon.save(headless, out, force=True)


def test_a_replaced_folder_keeps_its_mode(cli, command, out):
    out.mkdir(mode=0o700)
    cli(*command, status=0)
    assert stat.S_IMODE(out.stat().st_mode) == 0o700


@pytest.mark.parametrize(("mode", "umask"), [(0o600, 0o022), (0o644, 0o077)])
def test_a_graft_keeps_the_modes_of_its_target(cli, graft, mode, umask):
    target, command = graft
    for path in target.iterdir():
        path.chmod(mode)
    (target / "quantization_config.json").chmod(0o660)
    earlier = os.umask(umask)
    try:
        cli(*command, status=0)
    finally:
        os.umask(earlier)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in target.iterdir()}
    assert modes.pop("quantization_config.json") == 0o660
    assert set(modes.values()) == {mode} and "model-mtp.safetensors" in modes


# File systems


@pytest.fixture
def network_file_system(monkeypatch):
    fsync, refuse = os.fsync, failing(errno.EINVAL)
    monkeypatch.setattr(os, "fsync", lambda fd: refuse() if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync(fd))
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    monkeypatch.setattr(os, "posix_fadvise", failing(errno.ENOSYS), raising=False)
    for name in ("chmod", "chown", "link"):
        monkeypatch.setattr(os, name, lambda *_, **__: failing(errno.EOPNOTSUPP)())


def test_a_build_works_without_locks_and_flushes_of_folders(cli, command, out, network_file_system):
    assert "has no locks" in cli(*command, status=0).err
    cli(*command, "--force", "--link", status=0)
    cli("verify", out, status=0)


def test_a_graft_works_without_locks_and_flushes_of_folders(cli, graft, network_file_system):
    target, command = graft
    assert "has no locks" in cli(*command, status=0).err
    cli("verify", target, status=0)


def test_a_failed_flush_of_data_is_still_an_error(cli, command, out, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    assert "Input/output error" in cli(*command).error and not out.exists()


def test_a_refused_hard_link_becomes_a_copy(source, out, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EXDEV))
    monkeypatch.setattr(system, "try_reflink", lambda *_: False)
    assert any("made copies" in remark for remark in surgeon.save(surgeon.open(source), out, link=True))
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in SHARDS)


def with_bind_mount(folder, script):
    """Run Python with `folder` mounted on itself, in a mount namespace that ends with the process."""
    command = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" "$0" && exec "$@"', folder]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    return subprocess.run([*command, *script], capture_output=True, text=True)


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_an_output_that_is_a_bind_mount_is_refused_at_once(command, out, flags):
    out.mkdir()
    result = with_bind_mount(out, [*SURGEON, *command, *flags])
    assert result.returncode == 2 and "is a mount point" in result.stderr and not Staging(out).root.exists()


def test_a_source_on_a_bind_mount_is_copied_and_not_linked(source, out):
    script = "import sys, ckpt_surgeon as s; s.save(s.open(sys.argv[1]), sys.argv[2], link=True)"
    result = with_bind_mount(source, [sys.executable, "-c", script, source, out])
    assert result.returncode == 0, result.stderr
    assert [(out / name).stat().st_nlink for name in SHARDS] == [1, 1, 1]


# Signals and streams


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_exit_status_says_whether_a_signal_came_before_the_commit(command, out, number):
    statuses = set()
    for step in range(200):
        shutil.rmtree(out, ignore_errors=True)
        shutil.rmtree(Staging(out).root, ignore_errors=True)
        status = faults.run_with_fault(command, step, lambda: os.kill(os.getpid(), number))
        if status is None:
            break
        assert status == (0 if out.exists() else 2), step
        statuses.add(status)
    assert statuses == {0, 2}


def with_closed_pipe(arguments, *streams):
    reader, writer = os.pipe()
    os.close(reader)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | dict.fromkeys(streams, writer)
    result = subprocess.run([*SURGEON, *map(str, arguments)], text=True, **pipes)
    os.close(writer)
    assert "Traceback" not in (result.stderr or "") and "Broken" not in (result.stderr or "")
    return result.returncode


@pytest.mark.parametrize("streams", [["stdout"], ["stdout", "stderr"]], ids="+".join)
def test_a_closed_pipe_changes_neither_the_work_nor_the_status(command, source, out, streams):
    assert with_closed_pipe(command, *streams) == 0
    assert with_closed_pipe(["verify", out], *streams) == 0
    assert with_closed_pipe(["verify", source, "--json"], *streams) == 2
    assert with_closed_pipe(["--help"], *streams) == 2
    assert with_closed_pipe([], *streams) == 2


def test_a_build_works_without_standard_streams(cli, command, out):
    assert subprocess.run(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *SURGEON, *command]).returncode == 0
    cli("verify", out, status=0)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_result_that_cannot_be_stored_is_an_error(source):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*SURGEON, "inspect", source, "--json"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 2
    assert result.stderr == "error: Standard output cannot be written to: No space left on device.\n"


def test_a_name_outside_the_terminals_encoding_is_escaped(source, tmp_path):
    surgeon.save(surgeon.open(source), tmp_path / "模型")
    command = [*SURGEON, "verify", tmp_path / "模型"]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "latin-1"}, capture_output=True)
    assert result.returncode == 0 and rb"\u6a21\u578b" in result.stdout


def test_an_invalid_setting_of_the_progress_bar_is_ignored(source, out):
    surgeon.save(surgeon.open(source), out)
    screen, terminal = os.openpty()
    environment = os.environ | {"TQDM_MININTERVAL": "soon", "TQDM_ASCII": "1", "TQDM_BAR_FORMAT": "{absent}"}
    status = subprocess.run([*SURGEON, "verify", out], env=environment, stderr=terminal).returncode
    os.close(terminal)
    os.close(screen)
    assert status == 0


# The manifest


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (["subject"], []),
        (["subject", 0, "name"], "/absolute"),
        (["subject", 0, "name"], "config.json"),
        (["subject", 0, "digest", "sha256"], "0" * 64 + "\n"),
        (["subject", 0, "digest", "sha256"], "\udce9"),
        (["subject", 0, "annotations", "size"], True),
        (["predicate", "buildDefinition", "internalParameters", "history"], [{"passes": []}]),
        (["predicate", "buildDefinition", "resolvedDependencies", 0, "name"], 1),
        (["predicate", "runDetails", "builder", "version"], {}),
    ],
)
def test_a_damaged_manifest_is_refused(cli, source, out, keys, value):
    surgeon.save(surgeon.open(source), out)
    statement = inner = json.loads((out / "provenance.json").read_text())
    for key in keys[:-1]:
        inner = inner[key]
    inner[keys[-1]] = value
    (out / "provenance.json").write_text(json.dumps(statement))
    assert "is damaged (" in cli("verify", out).error


def test_help_imports_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *SURGEON[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and not imported & {"msgspec", "numpy", "huggingface_hub"}


def test_a_bug_does_not_end_with_the_status_of_a_finding(source):
    program = "from ckpt_surgeon.analysis import diff; diff.pairs = None; import ckpt_surgeon.__main__"
    result = subprocess.run([sys.executable, "-c", program, "diff", source, source], capture_output=True, text=True)
    assert result.returncode == 2 and "Traceback" in result.stderr and "TypeError" in result.stderr
