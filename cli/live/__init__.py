"""The engine's side of the live view. The screen's side is `EngineProcess`, in `child_process.py`."""
