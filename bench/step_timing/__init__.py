"""This package holds what the ranks of step_time.py run."""
