"""Writes what this rank was given to rank<N>.json in the working folder."""

import json
import os
import socket
import sys
from pathlib import Path

facts = {
    "arguments": sys.argv[1:],
    "environment": dict(os.environ),
    "host": socket.gethostname(),
    "master": socket.gethostbyname(os.environ["MASTER_ADDR"]),
    "interfaces": sorted(path.name for path in Path("/sys/class/net").glob("*/")),
    "cores": sorted(os.sched_getaffinity(0)),
}
Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(facts))
