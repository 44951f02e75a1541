"""Turns what the user chose into the settings that a command runs with. No command sees them unresolved."""
