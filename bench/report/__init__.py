"""This package turns the benchmarks' measurements into tables and charts."""
