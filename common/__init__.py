"""What every other folder may use. Nothing here imports torch."""
