"""The parts of bench/codec_peers.py."""
