"""The parts of training_report.py."""
