"""What runs under AppWorld's interpreter. It imports the standard library, `appworld` and its dependencies."""
