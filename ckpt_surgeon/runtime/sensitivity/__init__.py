"""What it costs to store a part of a model in another scheme, for `fit`.

samples    which windows of the text serve for rounding, for measuring, and for the final score
trials     a weight as each scheme or donor would store it
backward   the gradients at every linear layer, one layer at a time
costs      from those gradients and the trials' errors to KL
drafts     the acceptance that the MTP head loses under each trial
run        the forward pass, and then the backward pass
held_out   the score of the checkpoint that was built
"""
