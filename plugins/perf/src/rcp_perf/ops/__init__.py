"""The fused ops, for either backend.

Each module registers its kernels with `torch.library`, with their gradients and output shapes, and
offers functions with the plain ops' signatures after a first argument that names the backend.
Inputs that a kernel is not made for go to the plain op.
"""
