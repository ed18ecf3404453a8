"""The Python side of the formats in csrc/kernel: their arrays, and their values."""
