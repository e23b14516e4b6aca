"""Add what a fine-tune learned to another model:  python examples/task_vector.py TARGET TUNED BASE OUT"""

import sys

import numpy as np

import ckpt_surgeon as surgeon

LAYERS = "layers.1-,!norm"

target, tuned, base = (surgeon.open(source) for source in sys.argv[1:4])
# Nothing is computed or written here. The difference is worked out band by band while the result is saved.
learned = surgeon.combine_weights(tuned, base, LAYERS, np.subtract, name="subtract_base")
# A difference does not resemble any model, so the check for the same model must be turned off.
result = surgeon.combine_weights(target, learned, LAYERS, np.add, name="add_task_vector", allow_different_model=True)
surgeon.save(result, sys.argv[4])
