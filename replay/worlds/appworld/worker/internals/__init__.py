"""Every use that the workers make of AppWorld, and of its libraries, beyond their public API.

A shortcut that relies on what an internal does is taken only on the tested version. Warming is tried on any.
"""
