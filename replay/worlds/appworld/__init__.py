"""AppWorld, run in worker processes under its own interpreter."""
