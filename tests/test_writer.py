import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import faults
import pytest
import tiny
from oracles import contents, editing

import ckpt_surgeon as surgeon
from ckpt_surgeon import system
from ckpt_surgeon.storage.write import destination, stream
from ckpt_surgeon.storage.write.staging import Staging

RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def command(made, out):
    return ["hybrid", "--int4", made("auto-round", "llama"), "--fp8", made("fp8", "llama"), "-o", out, "--jobs", 1]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [faults.kill, faults.disk_full, faults.interrupt])
@pytest.mark.parametrize("force", [False, True])
def test_stopped_at_any_step_nothing_looks_complete_and_a_rerun_finishes(cli, command, tmp_path, out, fault, force):
    cli(*command, "--lm-head", "keep", status=0)
    old = out.rename(tmp_path / "old")
    cli(*command, status=0)
    wanted, command, resumed = contents(out), [*command, "--force"] if force else command, 0
    for step in itertools.count():
        shutil.rmtree(out)
        if force:
            shutil.copytree(old, out)
        if (status := faults.run_with_fault(command, step, fault)) is None:
            break
        assert status in (0, faults.KILLED, 2)
        if status == 0 or (status == 2 and fault is faults.disk_full):
            assert (status == 0) == (out.exists() and contents(out) == wanted), step
        if out.exists():
            assert contents(out) == wanted or (force and contents(out) == contents(old))
        elif force:
            assert contents(Staging(out).old) == contents(old)
        complete, dry_run, rerun = out.exists() and contents(out) == wanted, cli(*command, "--dry-run"), cli(*command)
        assert dry_run.status == rerun.status, step
        assert rerun.status == 0 or (complete and "exists" in rerun.error)
        assert contents(out) == wanted and sorted(path.name for path in tmp_path.iterdir()) == ["old", "out"], step
        resumed += "Resumed" in rerun.err
    assert step > 30 and resumed > 10


def test_data_is_flushed_before_the_rename(cli, command, out, monkeypatch):
    flushed, fsync, rename = set(), os.fsync, Path.rename

    def checked_rename(path, target):
        assert {entry.stat().st_ino for entry in (path, *path.iterdir())} <= flushed
        flushed.clear()
        return rename(path, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino) or fsync(descriptor))
    monkeypatch.setattr(Path, "rename", checked_rename)
    cli(*command, status=0)
    assert flushed == {out.parent.stat().st_ino}


def test_does_not_resume_from_other_inputs_with_the_same_headers(cli, made, copy, tmp_path, out):
    base = copy("gptq", "llama")
    command = ["hybrid", "--int4", base, "-o", out, "--jobs", 1]
    assert faults.run_with_fault(command, 14, faults.kill) == faults.KILLED and list(Staging(out).done.iterdir())
    for path in made("gptq", "llama", seed=1).glob("*.safetensors"):
        (base / path.name).write_bytes(path.read_bytes())
    assert "Resumed" not in cli(*command, status=0).err
    cli("hybrid", "--int4", base, "-o", tmp_path / "fresh", status=0)
    assert contents(out) == contents(tmp_path / "fresh")


@pytest.mark.parametrize("name", ["model-00003-of-00003.safetensors", "LICENSE"])
def test_an_input_that_changes_is_an_error(copy, tmp_path, out, name):
    base = copy("gptq", "llama")
    with pytest.raises(surgeon.SurgeonError, match=f"{name} changed"):
        surgeon.save(surgeon.hybrid(surgeon.open(base)), out, jobs=1, progress=lambda _: os.utime(base / name, (1, 1)))
    assert list(tmp_path.iterdir()) == [base]


def test_two_runs_do_not_mix(cli, command, out):
    with Staging(out).held():
        assert "Another run" in cli(*command).error
    assert not out.exists()


@pytest.mark.parametrize("place", ["gptq", "gptq/sub", "gptq/a/b", ".", "link", "link/sub", "fp8"])
def test_the_output_keeps_clear_of_the_inputs(cli, copy, tmp_path, place):
    base, donor = copy("gptq", "llama"), copy("fp8", "llama")
    (tmp_path / "link").symlink_to(base)
    before = sorted(tmp_path.rglob("*")), contents(tmp_path)
    for flags in (["--force"], ["--dry-run"]):
        error = cli("hybrid", "--int4", base, "--fp8", donor, "-o", tmp_path / place, *flags).error
        assert "the input" in error or "is a link" in error
    assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before


def test_force_spares_an_output_that_an_input_links_into(cli, command, tmp_path, out):
    cli(*command, status=0)
    (farm := tmp_path / "farm").mkdir()
    for path in out.iterdir():
        (farm / path.name).symlink_to(path)
    assert "holds files of" in cli("hybrid", "--int4", farm, "-o", out, "--force").error


def test_force_replaces_only_what_is_ours(cli, command, out):
    out.mkdir()
    (out / "thesis.txt").write_text("mine")
    assert "no manifest" in cli(*command, "--force").error
    (out / "thesis.txt").unlink()
    cli(*command, status=0)
    assert "--force" in cli(*command).error
    (out / ".notes").write_text("mine")
    assert ".notes" in cli(*command, "--force").error and (out / ".notes").exists()


def test_refuses_without_enough_disk(cli, command, tmp_path, monkeypatch):
    monkeypatch.setattr(destination.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 100_000))
    assert "100.00 kB free" in cli(*command).error and not list(tmp_path.iterdir())


def test_same_bytes_where_direct_io_is_refused(cli, command, out, monkeypatch):
    cli(*command, status=0)
    wanted, refusals = contents(out), []

    def refusing(real):
        def call(descriptor, *arguments):
            if system.fcntl.fcntl(descriptor, system.fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
                refusals.append(real)
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(descriptor, *arguments)

        return call

    monkeypatch.setattr(os, "preadv", refusing(os.preadv))
    monkeypatch.setattr(
        os,
        "pwrite",
        refusing(lambda descriptor, data, offset, pwrite=os.pwrite: pwrite(descriptor, data[:5000], offset)),
    )
    monkeypatch.setattr(stream, "BUFFER_BYTES", 8192)
    cli(*command, "--force", status=0)
    assert contents(out) == wanted


def test_unchanged_shards_are_copied_or_on_request_linked(cli, copy, tmp_path):
    source = copy("bf16")
    for name, flags in (("copied", []), ("linked", ["--link"])):
        folder = tmp_path / name
        cli("audit-sigma", source, "--fix", "--layers", 0, "--target-sigma", 0.05, "-o", folder, *flags, status=0)
        same = [
            path.name for path in folder.glob("*.safetensors") if path.read_bytes() == (source / path.name).read_bytes()
        ]
        linked = [path.name for path in folder.iterdir() if path.stat().st_nlink > 1]
        assert len(same) == 2 and sorted(linked) == (sorted(same) if flags else [])
        cli("verify", folder, status=0)


def test_a_cache_snapshot_is_named_by_its_id_and_never_linked(cli, made, tmp_path, out):
    repository = tmp_path / "models--org--name"
    (snapshot := repository / "snapshots" / ("ab" * 20)).mkdir(parents=True)
    (repository / "blobs").mkdir()
    for name, digest in contents(made("bf16")).items():
        shutil.copy(made("bf16") / name, repository / "blobs" / digest)
        (snapshot / name).symlink_to(f"../../blobs/{digest}")
    fix = ["audit-sigma", snapshot, "--fix", "--layers", 0, "--target-sigma", 0.05, "--link", "-o"]
    cli(*fix, out, status=0)
    assert all(path.lstat().st_nlink == 1 and not path.is_symlink() for path in out.iterdir())
    (source,) = json.loads((out / "provenance.json").read_text())["predicate"]["buildDefinition"][
        "resolvedDependencies"
    ]
    assert (source["name"], source["digest"]["gitCommit"]) == ("org/name", "ab" * 20)
    assert "inside the input" in cli(*fix, repository / "blobs/x").error
    shard = next(snapshot.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    assert f"{shard.name}: does not match the Hub's hash" in cli("check", snapshot, "--values", status=1).out


def test_a_touched_shard_is_hashed_again(cli, made, tmp_path, out):
    surgeon.save(surgeon.open(made("bf16")), first := tmp_path / "first")
    shard = first / "model-00003-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    os.utime(first / "provenance.json", (1, 1))
    assert any("recorded hash" in note for note in surgeon.save(surgeon.open(first), out, link=True))
    cli("verify", out, status=0)


def test_verify_names_each_difference(cli, command, tmp_path, out):
    cli(*command, status=0)
    manifest = (out / "provenance.json").read_text()
    listed = {subject["name"]: subject["digest"]["sha256"] for subject in json.loads(manifest)["subject"]}
    assert listed == {name: digest for name, digest in contents(out).items() if name != "provenance.json"}
    assert str(tmp_path.parent) not in manifest
    shard = next(out.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    (out / "LICENSE").rename(out / "COPYING")
    assert cli("verify", out, status=1).out.splitlines() == [
        f"changed: {shard.name}",
        "missing: LICENSE",
        "surplus: COPYING",
    ]
    with editing(out / "provenance.json") as statement:
        statement["subject"][0]["name"] = "../elsewhere"
    assert "damaged" in cli("verify", out).error
    statement["predicate"]["buildDefinition"]["internalParameters"]["format_version"] = 2
    (out / "provenance.json").write_text(json.dumps(statement))
    assert "upgrade" in cli("verify", out).error


def test_a_version_1_manifest_and_recipe_stay_readable(cli, tmp_path, out):
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    cli("verify", folder / "v1", status=0)
    cli("run", folder / "v1.toml", "-o", out, status=0)
    history = cli("inspect", out, "--json").json["history"]
    assert [[step["name"] for step in build["passes"]] for build in history] == [["quantize"], ["quantize", "rename"]]
    assert tiny.load(out)["model.layers.1.mlp.up_proj.weight"].tolist() == [[448, 2], [-3, 448]]


def test_a_version_1_manifest_with_a_donor_and_sealed_files_stays_readable(cli, tmp_path):
    folder = shutil.copytree(RELEASED / "v1-sealed", tmp_path / "sealed")
    cli("verify", folder, status=0)
    *_, taken, sealed = cli("inspect", folder, "--json").json["history"]
    assert [step["name"] for step in taken["donor_history"][-1]["passes"]] == ["halve"]
    assert sealed["sealed_files"] == ["NOTES.md"]
    surgeon.save(surgeon.open(RELEASED / "v1"), folder, force=True)
    assert (tmp_path / "sealed.edited/NOTES.md").read_text() == "Added after the build.\n"
