"""The parts of train_quality.py."""
