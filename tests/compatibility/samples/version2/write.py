"""Usage: write.py FOLDER

Writes checkpoints like those beside it, which version 0.2.0 wrote. Never replace those.
"""

import json
import sys
from pathlib import Path

import numpy as np

import gradwire

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import test_python_client_0_2 as client


def write(folder, ranks, shapes, options):
    def train(transport):
        with client.make_sharer(transport, shapes, **options) as sharer:
            if isinstance(options.get("bits"), str):  # Dense steps would leave no residuals.
                sharer.set_bits(1.0, [name for name in shapes if name != "bias"])
            owed = 0
            for step in range(60):
                given = [np.concatenate(client.gradients_of(shapes, rank, step)) for rank in range(ranks)]
                results = client.gradients_of(shapes, transport.rank, step)
                sharer.average(results)
                sharer.applied(0.5)
                owed += np.mean(given, axis=0, dtype=np.float64) - np.concatenate(results)
            budget = sharer.budget()
            assert not budget.measuring
            saved = {
                "budget": [budget.bits, budget.automatic, budget.tensors],
                "owed": client.fingerprint(owed),
            }
            sharer.save(folder, json.dumps(saved).encode())

    client.on_threads(train, gradwire.in_process_transports(ranks))


if __name__ == "__main__":
    for name, settings in client.CHECKPOINTS.items():
        write(Path(sys.argv[1]) / name, *settings)
