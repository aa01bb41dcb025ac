"""This package holds the recipes of recipes.py: their models and data, the methods, and the training loop."""
