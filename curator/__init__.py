"""Propose repairs, learn to, and measure them."""
