"""Devices, streams, events, graphs and host buffers. Start with `interface.py`."""
