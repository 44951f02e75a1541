"""Worlds on the nodes of a Ray cluster. Each node runs the ordinary engine, and the driver sees one."""
