"""einsum apart from PyTorch's machinery: parse, order, plan, and execute in plain torch."""
