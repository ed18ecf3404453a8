"""Tensors in, one update out. It knows no optimizer class."""
