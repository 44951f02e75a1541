"""The `curator` command. Heavy libraries are imported inside the commands that need them."""
