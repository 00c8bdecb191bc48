"""The parts of benchmark.py. feeds.py, floor.py and peer.py each run as a process of their own."""
