"""The mends for the tokenizer, the chat templates and the stop tokens."""

from ckpt_surgeon import limits
from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.checks.check import check_small_files
from ckpt_surgeon.core.finding import Remark
from ckpt_surgeon.folder import files, templates
from ckpt_surgeon.folder.tokenizer import MAIN, Tokenizer, with_stop_ids


def mend_tokenizer(checkpoint: Checkpoint, original: Checkpoint | None) -> Checkpoint:
    if "template-broken" in _fault_codes(checkpoint):
        checkpoint = _mend_templates(checkpoint, original)
    # Only a working template shows its stop token.
    faults = _fault_codes(checkpoint)
    if "stop-token-lost" in faults:
        checkpoint = _mend_stop_token(checkpoint)
    return _mend_truncation(checkpoint) if "tokenizer-truncates" in faults else checkpoint


def _fault_codes(checkpoint: Checkpoint) -> set[str]:
    return {finding.code for finding in check_small_files(checkpoint) if finding.severity != "note"}


def _mend_templates(checkpoint: Checkpoint, original: Checkpoint | None) -> Checkpoint:
    """A broken template gives way to a working one of its name: first the folder's own, then the original's."""
    tokenizer = Tokenizer(checkpoint)
    own = templates.templates_of(checkpoint)[: limits.TEMPLATES]
    candidates = [(checkpoint, template) for template in own]
    if original:
        candidates += [(original, template) for template in templates.templates_of(original)[: limits.TEMPLATES]]
    working = [pair for pair in candidates if not templates.trial(pair[1], tokenizer).syntax_error]
    result = checkpoint
    for broken in own:
        if not templates.trial(broken, tokenizer).syntax_error:
            continue
        for owner, replacement in working:
            if replacement.name == broken.name:
                result = templates.with_template(result, broken._replace(text=replacement.text)).with_source(owner)
                parameters = {"file": broken.file, "source": owner.base.source.name, "from_file": replacement.file}
                text = f"{broken.file}: {broken.title} is replaced with the one in {replacement.file} of {owner.label}."
                advice = "If the model was trained on yours, correct that by hand instead."
                remark = Remark.warning(f"{text} {advice}")
                result = result.edit("mend_template", parameters=parameters).with_remarks(remark)
                break
    return result


def _mend_stop_token(checkpoint: Checkpoint) -> Checkpoint:
    tokenizer = Tokenizer(checkpoint)
    token = templates.turn_end(tokenizer)
    assert token
    mended = with_stop_ids(checkpoint, [tokenizer.ids[token]])
    return mended.edit("mend_stop_token", parameters={"token": token, "id": tokenizer.ids[token]})


def _mend_truncation(checkpoint: Checkpoint) -> Checkpoint:
    content = files.settings(checkpoint, MAIN)
    if not content:
        return checkpoint
    mended = files.with_settings(checkpoint, MAIN, content | {"truncation": None, "padding": None})
    return mended.edit("mend_truncation")
