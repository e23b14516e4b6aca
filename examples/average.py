"""Average two checkpoints of one model, in any formats:  python examples/average.py A B OUT"""

import sys

import ckpt_surgeon as surgeon

first, second, out = sys.argv[1:]
average = surgeon.combine_weights(
    surgeon.open(first),
    surgeon.open(second),
    "!mtp,!vision",
    lambda ours, theirs: (ours + theirs) / 2,
    name="average",
)
for note in surgeon.save(average, out):
    print(note)
