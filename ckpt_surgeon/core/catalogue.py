"""The stable codes of findings, each with its symptom and its fix."""

from typing import Any

from ckpt_surgeon.core.finding import Finding
from ckpt_surgeon.units import shell_word

REPAIR = "ckpt-surgeon repair {source} -o OUT"
REPAIR_VALUES = "ckpt-surgeon repair {source} --values -o OUT"
RESTORE = "ckpt-surgeon repair {source} --from ORIGINAL -o OUT"
_DOWNLOAD = "Download the file again: hf download ORG/MODEL FILE --force-download --local-dir {source}"
_REPLACE = f"Download or export the checkpoint again, or take the original's modules: {RESTORE}"
_GRAFT = "ckpt-surgeon add-mtp --target {source} --source ORIGINAL"
DROP = "Remove it with a 'drop' pass, or if it belongs to the model, 'rename' it: ckpt-surgeon run RECIPE"
_NOTHING = "Nothing to do."

# code: (the symptom that a user sees, the fix)
CATALOGUE = {
    "file-missing": ("Loading fails, or an older engine starts and emits nonsense.", _DOWNLOAD),
    "file-unreadable": ("Loading fails with a header error that names no file.", _DOWNLOAD),
    "index-unreadable": ("Loading fails.", REPAIR),
    "index-missing": ("transformers finds no weights.", REPAIR),
    "index-outside": (
        "Loaders read outside the folder or skip the file.",
        "Move the file into the folder, then: " + REPAIR,
    ),
    "index-wrong-file": ("Loaders that follow the index do not find the tensor.", REPAIR),
    "index-phantom": ("Loaders that follow the index fail or leave a weight unset.", REPAIR),
    "index-unlisted-file": ("Engines skip the file; an MTP head in it accepts nothing.", REPAIR),
    "index-unlisted-tensor": ("Loaders that follow the index skip the tensor.", REPAIR),
    "index-metadata": ("transformers fails with a KeyError.", REPAIR),
    "index-total-size": ("None: loaders ignore it.", _NOTHING),
    "stray-weights": ("Some loaders take this file instead of the indexed ones, or on top of them.", REPAIR),
    "other-weights": ("None: loaders read one set.", _NOTHING),
    "duplicate-tensor": ("File order decides which copy is used; some loaders refuse.", REPAIR),
    "stale-tensor": ("Engines read whole files, and meet a tensor that they have no place for.", REPAIR),
    "config-missing": ("No engine can tell what model this is.", f"Copy the original's config.json: {RESTORE}"),
    "config-unreadable": ("Loading fails.", "Correct the file, or copy it from the original release."),
    "config-encoding": ("transformers says that the file is not valid JSON.", REPAIR),
    "config-copies-disagree": ("An edit has no effect, or tools disagree: engines read config.json first.", REPAIR),
    "config-copy-stale": ("None: config.json wins.", _NOTHING),
    "config-dimension": ("Loading fails on a size mismatch, or layers are silently left out.", REPAIR),
    "config-method": ("Loading fails, or transformers ignores the quantization and emits nonsense.", REPAIR),
    "config-status": ("transformers looks for unpacked weights, and runs on fresh ones.", REPAIR),
    "config-tied": ("The stored LM head is replaced by the embedding, or loading fails.", REPAIR),
    "config-dtype": ("transformers loads the model in FP32, and crashes on CUDA.", REPAIR),
    "setting-misread": ("The model loads with other settings than you gave it and answers worse, or fails.", REPAIR),
    "generation-setting": ("Answers are cut short or refused.", "Correct or remove the key, unless you meant it."),
    "routing-invalid": (
        "The first request fails, or tokens go to the wrong experts.",
        "Correct the config. After pruning, n_group and topk_group of 1 choose among all experts.",
    ),
    "routing-table": (
        "Requests fail on an index, or tokens go to the wrong experts.",
        f"After pruning, renumber the table too. Otherwise take the original's: {RESTORE}",
    ),
    "scale-uncalibrated": (
        "The engine fails an assertion, or answers worse or with NaN.",
        "Quantize the 16-bit model again, with calibration data that reaches these layers.",
    ),
    "drafter-mask": (
        "vLLM fails while it sets up the drafter, or on an index.",
        "Set dflash_config.mask_token_id to the token that the drafter was trained with.",
    ),
    "manifest-unreadable": ("None in an engine, but the folder cannot be verified.", "Build the checkpoint again."),
    "mtp-absent": ("Speculative decoding accepts nothing and slows generation.", _GRAFT),
    "mtp-undeclared": ("The engine cannot set up MTP although the head is there.", REPAIR),
    "mtp-incomplete": ("Speculative decoding accepts nothing, or does not start.", _GRAFT + " --replace -o OUT"),
    "mtp-projection-quantized": ("Some engines accept no drafts.", "ckpt-surgeon add-mtp --target {source} -o OUT"),
    "scheme-mismatch": ("Loading fails, or the engine starts and emits nonsense.", REPAIR),
    "scheme-undeclared": ("Current vLLM copes; older releases and other loaders may fail.", REPAIR),
    "scale-dtype": ("transformers crashes on CUDA.", REPAIR),
    "head-target": ("vLLM does not take the LM head for quantized, and fails on its scale.", REPAIR),
    "fused-mixed": ("The engine rejects a fused module of mixed precision.", REPAIR),
    "surplus-prefix": ("Loading fails, or the model runs on freshly initialized weights.", REPAIR),
    "text-only-names": ("transformers runs on freshly initialized weights.", REPAIR),
    "tensor-missing": ("vLLM starts without a word, and emits NaN or nonsense.", _REPLACE),
    "module-missing": ("The engine starts with weights left unset, or refuses to load.", _REPLACE),
    "experts-rearranged": ("Loading fails, or the experts stay unset or compute nonsense.", REPAIR),
    "experts-pruned": (
        "Loading fails on a size mismatch.",
        "Prune all layers alike, and give the config their number of experts.",
    ),
    "router-unpruned": ("Loading fails on a size mismatch.", f"Keep the rows of the remaining experts: {RESTORE}"),
    "mtp-unpruned": ("Speculative decoding does not start.", f"Drop the head: {REPAIR}"),
    "surplus-module": ("vLLM stops on an unknown name; transformers ignores it.", RESTORE),
    "vision-absent": ("Loading fails, or images give nonsense.", "Serve it with --language-model-only."),
    "tensor-shape": ("Loading fails on an assertion, or scales apply to the wrong weights.", _REPLACE),
    "tensor-parallel": ("The engine refuses to start at this size, or falls back on a slow kernel.", REPAIR),
    "marlin-scales": ("The engine starts without a word, and answers much worse. Few drafts are accepted.", REPAIR),
    "lm-head-unsupported": ("Loading fails on the LM head's scale.", REPAIR),
    "rope-rows": ("The engine starts, and emits nonsense.", REPAIR),
    "group-size": ("The engine finds no kernel, or only a slow one.", "Quantize with groups of 32, 64 or 128."),
    "engine-version": ("That release of the engine fails to load it.", "Use a later release."),
    "ngram-table-format": ("Loading fails, or the table's codes are taken for its values.", REPAIR),
    "ngram-table-unsupported": ("Loading fails.", "Take the table from another release, with a recipe's take pass."),
    "expert-dtype": ("Loading fails on the experts' shapes.", REPAIR),
    "scales-rounded": ("The engine starts, and those layers are wrong by up to a factor of 1.4.", REPAIR),
    "names-unsupported": ("vLLM fails to load it; transformers can.", "Start from a copy with the release's names."),
    "scheme-unsupported": ("The engine fails to load it with its default settings.", REPAIR),
    "sglang-config": ("SGLang fails while it loads the weights.", REPAIR),
    "drafter-config": ("vLLM fails while it loads the drafter, or leaves a scale unset.", REPAIR),
    "drafter-layers-differ": (
        "vLLM fails while it loads the drafter.",
        "ckpt-surgeon quantize {source} --select '*' --scheme bf16 -o OUT",
    ),
    "draft-vocabulary": (
        "Few drafts are accepted, or the engine fails on an index.",
        "Download the drafter again, or trim the untrimmed one with 'ckpt-surgeon trim-drafter'.",
    ),
    "adapter-only": ("Engines find no model here.", "ckpt-surgeon merge-lora --base BASE --adapter {source} -o OUT"),
    "lora-unmerged": ("vLLM stops on an unknown name; transformers runs on fresh weights.", REPAIR),
    "architecture-stale": ("vLLM builds another model than the stored one, and fails while loading.", REPAIR),
    "router-quantized": ("Engines have no place for the router's scale, and fail or route wrongly.", REPAIR),
    "kv-scale-shape": (
        "vLLM stops while loading.",
        "Quantize again with one KV scale for each layer, or remove these with a 'drop' pass: ckpt-surgeon run RECIPE",
    ),
    "kv-scale-unused": ("vLLM stops while loading.", REPAIR),
    "tokenizer-absent": ("The engine does not start.", RESTORE),
    "processor-absent": ("The processor does not load, so the engine starts only for text.", RESTORE),
    "template-broken": ("The server starts, and chat requests fail.", f"Correct the template, or: {RESTORE}"),
    "stop-token-lost": ("Answers run on to the token limit.", REPAIR),
    "tokenizer-truncates": ("Prompts are cut short or padded, and large images fail.", REPAIR),
    "tokens-past-embedding": (
        "An index error or a CUDA assertion, on prompts with these tokens.",
        "Call resize_token_embeddings before training, and save again; or use the model's own tokenizer.",
    ),
    "lost-mtp": ("No speculative decoding, or one that accepts nothing.", RESTORE),
    "lost-vision": ("The model takes no images, or fails to load.", RESTORE),
    "lost-processor": ("Images or videos fail, or the engine does not start.", RESTORE),
    "lost-tokenizer": ("The tokenizer does not load, or works otherwise than in training.", RESTORE),
    "lost-template": ("Chat requests fail, or get another format than in training.", RESTORE),
    "lost-stop-token": ("Answers run on past their end.", RESTORE),
    "lost-setting": ("A default takes the place of the original's value.", RESTORE),
    "lost-tensor": ("Loading fails, or the model computes without it and answers worse.", RESTORE),
    "lost-precision": ("The model answers worse. A rounded router's bias chooses other experts.", RESTORE),
    "lost-file": ("The model's own code does not load.", RESTORE),
    "lost-token": (
        "Text is split into other ids than the model was trained on.",
        "Unless the model was trained with this tokenizer, copy the original's and add your tokens to that.",
    ),
    "changed": ("None, if you meant it.", _NOTHING),
    "other-format": ("None.", _NOTHING),
    "norms-shifted": ("The model loads cleanly and emits nonsense.", REPAIR_VALUES),
    "mtp-norms-shifted": ("Speculative decoding accepts few drafts, without any message.", REPAIR_VALUES),
    "tied-head-differs": (
        "vLLM uses the embedding in place of the head, and answers worse or nonsense.",
        REPAIR_VALUES,
    ),
    "global-scales-unshared": ("vLLM applies one of the scales to all, and answers worse.", REPAIR_VALUES),
    "global-scale-inverted": ("The model loads cleanly and emits nonsense.", REPAIR_VALUES),
    "fp8-unscaled": ("The model loads cleanly, and these layers contribute nothing.", _REPLACE),
    "weight-huge": ("Activations overflow, although no weight is NaN or infinite.", _REPLACE),
    "not-finite": ("Logits become NaN, and the model repeats one token.", _REPLACE),
    "zero-scale": ("A block of weights is lost without any message.", _REPLACE),
    "zero-stretch": ("The model loads cleanly and answers worse.", _DOWNLOAD),
    "zero-rows": ("None, if these rows are padding or unused.", _NOTHING),
    "zero-point": ("Kernels that read zero points give wrong output; the others do not.", REPAIR_VALUES),
    "activation-order": ("vLLM 0.36 refuses the checkpoint.", "Use a release made with desc_act=false."),
    "hash-mismatch": ("Anything: the file is not what was written.", _DOWNLOAD),
    "checks-skipped": ("None.", _NOTHING),
}
# The codes whose fault lies in how an engine takes the checkpoint.
_ENGINE_CODES = (
    "tensor-parallel",
    "marlin-scales",
    "lm-head-unsupported",
    "rope-rows",
    "scheme-unsupported",
    "sglang-config",
    "drafter-config",
    "ngram-table-format",
    "expert-dtype",
    "scales-rounded",
)
_MOST_SUBJECTS = 20


def symptom_of(code: str) -> str:
    return CATALOGUE[code][0]


def usual_fix(code: str) -> str:
    """The fix for a code, with {source} in place of the checkpoint's path."""
    return CATALOGUE[code][1]


def beyond_repair(code: str) -> str:
    """The fix for a fault that `repair` could not mend."""
    if (fix := usual_fix(code)) not in (REPAIR, REPAIR_VALUES):
        return fix
    if code in _ENGINE_CODES:
        return (
            "'repair' cannot mend this. Serve it as the finding says, if it names a way, or on another engine or GPU. "
            "Or build it again from its original, for this engine and GPU."
        )
    if code == "experts-rearranged":
        return f"Export it again in the original's layout, or let the original show how to read them: {RESTORE}"
    if code == "lora-unmerged":
        return (
            "Put the adapter_config.json of this training into the folder, since it gives lora_alpha, then: " + REPAIR
        )
    if code in ("stray-weights", "duplicate-tensor"):
        return "Move the files that are no part of the model out of the folder, then: " + REPAIR
    return usual_fix("config-unreadable") if code.startswith("config-") else _REPLACE


def fix_for(finding: Finding, source: str, after_repair: bool = False, original: str | None = None) -> str:
    """The way out, with the user's own paths in its command."""
    fix = finding.fix or usual_fix(finding.code)
    if after_repair and (not finding.fix or finding.is_for_repair):
        fix = beyond_repair(finding.code)
    words = {"ORIGINAL": _as_argument(original)} if original else {}
    if len(finding.subjects) == 1 and finding.code in ("file-missing", "file-unreadable", "hash-mismatch"):
        words["FILE"] = _as_argument(finding.subjects[0])
    return " ".join(words.get(word) or word.format(source=_as_argument(source)) for word in fix.split(" "))


def _as_argument(path: str) -> str:
    return shell_word(f"./{path}" if path.startswith("-") else path)


def as_json(
    findings: list[Finding], source: str, after_repair: bool = False, original: str | None = None
) -> list[dict[str, Any]]:
    return [
        {
            "severity": finding.severity,
            "code": finding.code,
            "message": finding.message,
            "symptom": symptom_of(finding.code),
            "fix": fix_for(finding, source, after_repair, original),
            "count": len(finding.subjects),
            "subjects": finding.subjects[:_MOST_SUBJECTS],
        }
        for finding in findings
    ]
