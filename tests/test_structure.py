"""The shape of the package: imports run one way, and one file holds the private names of transformers and torch."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import ckpt_surgeon

PACKAGE = Path(ckpt_surgeon.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or not path.name.startswith("__")
}
# Each may import only those before it. docs/architecture.md has the same order.
ORDER = """
version limits errors units core system workers processes codecs families checkpoint dialects storage folder texts
checks engines analysis adapters passes runtime evaluation calibration tuning fitting build commands recipe bench cli
""".split()  # noqa: SIM905
RUN_MODELS = ("runtime", "evaluation", "calibration", "tuning", "fitting")


def imports_of(tree):
    """Also those inside functions, and those for annotations."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_imported_by(name):
    own = (each.removeprefix("ckpt_surgeon.") for each in imports_of(FILES[name]) if each.startswith("ckpt_surgeon."))
    return {each if each in FILES else each.rpartition(".")[0] for each in own}


def folder(name):
    return name.partition(".")[0]


def test_imports_run_one_way_between_folders():
    upward = [
        f"{name} imports {other}"
        for name in FILES
        for other in files_imported_by(name)
        if ORDER.index(folder(other)) > ORDER.index(folder(name))
    ]
    assert not upward


def test_no_files_import_each_other():
    graph = {name: files_imported_by(name) for name in FILES}
    # A scheme names its codec, whose methods take modules, which have a scheme. This import is only for annotations.
    graph["core.scheme"].remove("core.codec")
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_the_folders_that_run_a_model_import_torch():
    users = {name for name, tree in FILES.items() if {"torch", "transformers"} & set(map(folder, imports_of(tree)))}
    assert set(map(folder, users)) == set(RUN_MODELS)


def private_names(tree):
    """The attributes with a leading underscore that it uses and does not define, and the unofficial imports."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)} | {"_replace", "_asdict"}
    own |= {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "self"}
    found = {node.attr for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")} - own
    return found | {name for name in imports_of(tree) if name.startswith(("transformers.", "torch.utils."))}


def test_one_file_has_the_private_names():
    found = {name: private_names(tree) for name, tree in FILES.items() if folder(name) in RUN_MODELS}
    assert [name for name, names in found.items() if names] == ["runtime.internals"]


@pytest.mark.parametrize(
    ("holder", "names"),
    [
        ("torch.cpu", "_is_avx512_bf16_supported"),
        ("torch", "_grouped_mm"),
        ("pytree", "tree_flatten tree_unflatten tree_leaves tree_map_only TreeSpec"),
        ("loading", "Concatenate WeightConverter WeightRenaming dot_natural_key rename_source_key"),
        ("config", "_decode_special_floats _attn_implementation _experts_implementation"),
        ("network", "_get_dtype_plan _keys_to_ignore_on_load_unexpected all_tied_weights_keys"),
        ("a loaded parameter", "_is_hf_initialized"),
        ("network", "_buffers _parameters"),
        ("experts", "_apply_gate act_fn has_bias has_gate is_concatenated is_transposed"),
    ],
)
def test_the_private_names_are_where_they_were(tmp_path, holder, names):
    import scoring
    import torch

    from ckpt_surgeon.runtime import internals

    network = scoring.load(scoring.write_model(tmp_path / "model", kind="mixtral", num_local_experts=2))
    holders = {"torch": torch, "torch.cpu": torch.cpu, "pytree": internals.pytree, "loading": internals.loading}
    holders |= {"network": network, "config": network.config, "experts": network.model.layers[0].mlp.experts}
    holders["a loaded parameter"] = network.lm_head.weight
    moved = [name for name in names.split() if not hasattr(holders[holder], name)]
    assert not moved, f"{holder} no longer has {moved}. Adapt ckpt_surgeon/runtime/internals.py."
