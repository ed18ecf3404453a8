"""Takes finished wheels to their users."""

TIMEOUT_SECONDS = 300  # for any one request
