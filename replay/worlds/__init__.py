"""The environments that episodes are played in."""
