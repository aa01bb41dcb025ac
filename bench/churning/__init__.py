"""This package holds the parts of churn.py: a replica, and the audit of what the replicas report."""
