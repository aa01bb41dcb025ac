"""Lists the recipes by group. No hyperparameter is tuned for a lossy method."""

from dataclasses import replace
from functools import partial

from . import hard, hub, scratch
from .optimizers import Settings
from .recipe import Recipe

PRETRAINING = Settings()
MUON = Settings(optimizer="muon")
PLAIN_ADAM = Settings(beta2=0.999, weight_decay=0, clip_norm=None)
SGD = Settings(optimizer="sgd")
# These are the defaults of the Trainer of Transformers: no warm-up, and a linear fall over the whole run.
FINE_TUNING = Settings(beta2=0.999, weight_decay=0, warm_up=0, decay=1)

fine_tune = partial(Recipe, settings=FINE_TUNING, steps=100, ranks=(2, 8), held_out=512, fine_tune=True)
SMOLLM = fine_tune(
    partial(hub.smollm, context=512), rates=(5e-5, 4e-4), steps=150, batch=16, held_out=256, at_once=32
)
SHORT_SMOLLM = fine_tune(partial(hub.smollm, context=32), rates=(5e-5,), batch=4, ranks=(2,), held_out=64)
GPT = Recipe(scratch.gpt, PRETRAINING, (2e-3,), steps=2000, batch=64, ranks=(2, 8))
CNN = Recipe(scratch.cnn, SGD, (0.2,), steps=1200, batch=512, ranks=(2, 8))

GROUPS = {
    "hard": {
        "unlike-rows": Recipe(hard.unlike_rows, PLAIN_ADAM, (5e-3,), steps=300, batch=64),
        "unlike-columns": Recipe(hard.unlike_columns, PLAIN_ADAM, (5e-3,), steps=300, batch=64),
        "table": Recipe(hard.rare_rows, PLAIN_ADAM, (1e-1,), steps=60, batch=8192),
        "spikes": Recipe(hard.spikes, replace(PLAIN_ADAM, clip_norm=1), (5e-3,), steps=400, batch=64),
        "small-cnn": Recipe(hard.small_cnn, PLAIN_ADAM, (3e-3,), steps=300, batch=32),
        "small-gpt": Recipe(hard.small_gpt, PRETRAINING, (7e-4,), steps=200, batch=8),
        "small-gpt-muon": Recipe(hard.small_gpt, MUON, (4e-3,), steps=200, batch=8),
    },
    "small-fine-tunes": {
        "minilm": fine_tune(hub.minilm, rates=(5e-5,), batch=16),
        "resnet": fine_tune(hub.resnet, rates=(5e-5,), batch=32, held_out=1000),
        "short-smollm": SHORT_SMOLLM,
        "short-smollm-lora": replace(
            SHORT_SMOLLM, load=partial(hub.smollm, context=32, lora=True), rates=(4e-4,)
        ),
    },
    "fine-tunes": {
        "smollm": SMOLLM,
        "smollm-lora": replace(SMOLLM, load=partial(hub.smollm, context=512, lora=True)),
    },
    "scratch": {
        "gpt": GPT,
        "gpt-mistuned": replace(GPT, rates=(2e-3 / 3, 4e-3)),
        "gpt-sgd": replace(GPT, settings=SGD, rates=(0.3,)),
        "cnn": replace(CNN, ranks=(2, 8, 32)),
        "cnn-adamw": replace(CNN, settings=PRETRAINING, rates=(1e-2,)),
        # No sweep has confirmed the rates of these two. `--methods dense --rates ...` makes one.
        "gpt-muon": replace(GPT, settings=MUON, rates=(3e-3,)),
        "experts": replace(GPT, load=scratch.experts),
        "llama": Recipe(
            partial(hub.llama, context=512),
            PRETRAINING,
            (5e-4,),  # Dense does worse at half of it, and is erratic at twice.
            steps=600,
            batch=16,
            ranks=(2, 8),
            held_out=256,
            at_once=32,
        ),
    },
}
RECIPES = {name: recipe for group in GROUPS.values() for name, recipe in group.items()}
