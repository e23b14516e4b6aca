"""Calibrated rounding, one layer at a time.

sample      which windows of the text are used
matrices    which parameters of the model hold the weights that are to be rounded
inputs      what each matrix is multiplied with, in the original model and in the one rounded so far
last_matrix the matrix that ends a dense layer, and the error that it can make up for
solver      error feedback: from weights and the moments of their inputs to codes and scales
rounding    the solver applied to a linear layer, or to a layer's experts
run         the layers in turn, then the LM head and the MTP head
"""
