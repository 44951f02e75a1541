from replay.given import remember_given, was_given

__all__ = ["remember_given", "was_given"]
