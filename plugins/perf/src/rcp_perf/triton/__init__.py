"""The GPU backend. Its kernels also run on a CPU, in Triton's interpreter.

Every value is widened to fp32 as it is loaded, and every offset is 64 bits wide.
"""
