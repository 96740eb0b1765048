def variety(answer, row):
    """A random model's answers differ in this, so that GRPO has something to learn."""
    return len(set(answer))
