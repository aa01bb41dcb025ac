"""The codec alone, on NumPy arrays: what one message leaves out, later ones deliver.

python examples/numpy_codec.py
"""

import numpy as np

import gradwire

ELEMENTS, STEPS = 100_000, 50

codec = gradwire.Codec([gradwire.TensorSpec("weights", ELEMENTS)], bits=1.0)
message = np.empty(codec.message_bytes, np.uint8)
result = np.empty(ELEMENTS, np.float32)
given, delivered = np.zeros(ELEMENTS), np.zeros(ELEMENTS)

random = np.random.default_rng(0)
for _ in range(STEPS):
    gradient = random.standard_normal(ELEMENTS, np.float32)
    codec.encode([gradient], message)
    codec.decode(message, [result], 1.0)
    given += gradient
    delivered += result

error = np.linalg.norm(given - delivered) / np.linalg.norm(given)
print(f"{8 * message.size / ELEMENTS:.2f} bits an element; the sum has a relative error of {error:.3f}")
