"""Sample from a policy and train it."""
