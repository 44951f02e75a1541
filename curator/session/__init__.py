"""Opens what a plan names: the world, the actor and the curators."""
