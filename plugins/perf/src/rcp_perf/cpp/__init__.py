"""The CPU backend: the C++ in `csrc/`, compiled at first use and called through ctypes."""
