"""What runs under AppWorld's interpreter. It imports only the standard library, `appworld`, its libraries and itself."""
