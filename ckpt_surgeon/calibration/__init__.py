"""Calibrated rounding, one layer at a time. Passes only ask for it, and `build` runs it before it writes.

run        the layers in turn, then the LM head and the MTP head
sample     the windows that it learns from, some of which the model may write as its `own_text`
matrices   the weights that are to be rounded, and what each is multiplied with
rounding   a layer's matrices through the solver, to the bytes that are stored
solver     error feedback: from weights and the Hessians of their inputs to codes and scales
scratch    the folder that keeps finished layers. It is the only one of these that needs no torch.
"""
