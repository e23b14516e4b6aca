"""Tuning a quantized model's scales, norms and routers towards its original. `build` runs it before it writes.

run      the plan, and the rounds of training, each of which is kept only if held-out text gains
student  the quantized model with gradients, and its KL from the original on a batch
gains    the numbers that are trained: a factor for each stored scale, and for each element of a norm or a router
"""
