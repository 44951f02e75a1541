"""Sees what a user's world does outside its memory: the files that it uses, and what it connects to or starts."""
