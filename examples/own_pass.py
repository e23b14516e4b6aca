"""A pass is any function from checkpoint to checkpoint:  python examples/own_pass.py SRC OUT"""

import sys

import ckpt_surgeon as surgeon


def clip_conv1d(checkpoint: surgeon.Checkpoint, limit: float) -> surgeon.Checkpoint:
    return surgeon.map_weights(checkpoint, "conv1d", lambda rows: rows.clip(-limit, limit), name="clip_conv1d")


def drop_vision(checkpoint: surgeon.Checkpoint) -> surgeon.Checkpoint:
    return checkpoint.edit("drop_vision", drop=checkpoint.select("vision"))


source, out = sys.argv[1:]
for note in surgeon.save(drop_vision(clip_conv1d(surgeon.open(source), 0.125)), out):
    print(note)
