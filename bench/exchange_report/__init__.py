"""The parts of bench/exchange_targets.py."""
