"""Read weights as arrays, and put new ones in:  python examples/edit_weights.py SRC OUT"""

import sys

import numpy as np

import ckpt_surgeon as surgeon

source, out = sys.argv[1:]
checkpoint = surgeon.open(source)

# Tensor.numpy() and Tensor.torch() give a tensor as it is stored.
(embedding,) = checkpoint.select("embedding")
table = checkpoint.tensors[f"{embedding.name}.weight"].numpy()
print(f"{embedding.name}: {table.shape}, largest magnitude {np.abs(table).max():.3g}")

# Start token 0 afresh from the mean of all tokens. The float32 array is stored in the tensor's present dtype.
table[0] = table.mean(axis=0)
arrays = {f"{embedding.name}.weight": table}

# Module.values() decodes any format. Remove one direction from what layers 0 and 1 write.
direction = table[1] / np.linalg.norm(table[1])
for module in checkpoint.select("layers.0-1.mlp.down_proj"):
    weight = module.values()
    arrays[module.name] = weight - np.outer(direction, direction @ weight)

for note in surgeon.save(surgeon.put_tensors(checkpoint, arrays, name="edit_weights"), out):
    print(note)
