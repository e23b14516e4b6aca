"""A digest that tells one model from another."""

import json
from hashlib import sha256

from ckpt_surgeon.checkpoint import Checkpoint
from ckpt_surgeon.core.tensor import Stored, Tensor
from ckpt_surgeon.workers import Advance, in_parallel


def fingerprint(checkpoint: Checkpoint) -> str:
    """Hash the settings and every byte of every tensor, so that a copy on another machine gives the same.

    A tensor on the Hub is not downloaded for this: its commit and its place stand for its bytes.
    """
    remote = {file for each in checkpoint.sources if each.source.path is None for file in each.source.files.values()}

    def digest_of(tensor: Tensor, advance: Advance) -> str:
        digest, origin = sha256(ascii([tensor.dtype, tensor.shape]).encode()), tensor.origin
        if not any(leaf.origin[0] in remote for leaf in tensor.leaves()):
            for chunk in tensor.chunks():
                digest.update(chunk.data)
                advance(len(chunk))
        elif isinstance(origin, Stored):
            digest.update(ascii([origin.file.stamp, origin.offset]).encode())
        else:
            digest.update(ascii([origin.op.fingerprint(), [digest_of(t, advance) for t in origin.inputs]]).encode())
        return digest.hexdigest()

    tensors = checkpoint.tensors
    digests = dict(zip(tensors, in_parallel(digest_of, list(tensors.values())), strict=True))
    return sha256(json.dumps([checkpoint.settings, digests], sort_keys=True).encode()).hexdigest()
