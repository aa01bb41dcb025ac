"""Lists the recipes by group. Every hyperparameter was chosen for dense training alone."""

from dataclasses import replace

from . import hard
from .optimizers import Settings
from .recipe import Recipe

PRETRAINING = Settings()
MUON = Settings(optimizer="muon")
PLAIN_ADAM = Settings(beta2=0.999, weight_decay=0, clip_norm=None)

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
}
RECIPES = {name: recipe for group in GROUPS.values() for name, recipe in group.items()}
