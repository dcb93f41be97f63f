"""The commands. Only the engine imports torch and Triton, so that the screen opens at once."""
