"""Tries built wheels as a user would: installed by name beside a real torch."""
