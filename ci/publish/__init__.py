"""Takes finished wheels to their users."""
