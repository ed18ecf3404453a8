"""What scripts/plot-bench draws."""
