"""Judge a quantization before anything is written:  python examples/report.py SRC"""

import sys

import ckpt_surgeon as surgeon

original = surgeon.open(sys.argv[1])
quantized = surgeon.quantize(original, "mlp,!layers.0", "int8")

before, after = (surgeon.inspect(checkpoint)["bytes_per_token"] for checkpoint in (original, quantized))
print(f"A token reads {after / before:.0%} of the bytes that it did.")

for module in surgeon.diff(original, quantized)["modules"]:
    print(f"{module['name']}: {module['a']} -> {module['b']}, error {module['error']:.2%}")

for finding in surgeon.check(quantized, tp=2, gpu="hopper")["findings"]:
    print(f"{finding['severity']}: {finding['message']}")
