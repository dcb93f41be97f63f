"""From a hub id or a folder to weights on a device. Start with `loader.py`."""
