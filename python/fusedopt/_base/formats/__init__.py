"""The Python side of the formats in csrc/kernel: their slots, and their values."""
