"""The parts of speed.py. Each `with_*` module runs in the Python that has its library."""
