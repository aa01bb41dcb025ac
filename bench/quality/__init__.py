"""This package holds the models, the methods and the training loop of train_quality.py."""
