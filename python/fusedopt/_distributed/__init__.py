"""Shards, collectives, and the wrappers that stand between a model and its optimizer."""
