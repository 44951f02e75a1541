"""A vLLM server in the place of a model in this process. vLLM itself is never imported."""
