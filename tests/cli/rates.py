"""Rates as people type them. The program and launch/cluster must read them alike."""

SPELLINGS_OF_2500_MBIT = [
    "2500mbit",
    "2.5G",
    "2.5 G",
    "2.5Gbit",
    "2.5Gbps",
    "2.5Gb/s",
    "2.5 Gbit/s",
    "2.5GbE",
    "2.5e9",
    "2.5E+3M",
    "2500000000",
    "25e8bps",
    ".0025T",
]
BYTES = ["1GB", "1GB/s", "100 MBps", "1GBPS", "1Gbyte/s", "1GiB"]
NO_RATES = ["10", "1,5G", "1Gibit", "G", "1e", "-1G", "1G/h"]
