"""Each other rank sends rank 0 some bytes, or gets them from it. Rank 0 prints the seconds that took."""

import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

direction, size = sys.argv[1], int(sys.argv[2])
address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def ask(peer):
    peer.sendall(bytes(size if direction == "out" else 1))
    with peer.makefile("rb") as stream:
        assert stream.read(size if direction == "in" else 1)


if os.environ["RANK"] == "0":
    with socket.create_server(address) as server, ThreadPoolExecutor(8) as pool:
        peers = [server.accept()[0] for _ in range(int(os.environ["WORLD_SIZE"]) - 1)]
        start = time.monotonic()
        list(pool.map(ask, peers))
        print(time.monotonic() - start)
else:
    while (master := socket.socket()).connect_ex(address) != 0:
        time.sleep(0.02)
    master.makefile("rb").read(size if direction == "out" else 1)
    master.sendall(bytes(size if direction == "in" else 1))
