"""Measure curators from their rows."""
