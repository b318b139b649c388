"""Faster kernels for rcp's ops table: C++ on a CPU, Triton and CUDA on a GPU."""
