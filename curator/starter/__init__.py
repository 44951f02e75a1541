"""The starter kit: generated tasks on the real AppWorld apps, and small models made for them."""
