"""Builds one wheel from the sources, and audits its bytes."""
