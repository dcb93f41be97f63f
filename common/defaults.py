"""What runs when nothing else is asked for."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Why is the sky blue?"
DEFAULT_CONTEXT = 2048  # in tokens
BURST = 8  # in slow motion the engine makes this many tokens at full speed, and then pauses
