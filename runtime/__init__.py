"""The five things that asynchronous execution is made of, on any device.

device   owns memory, and prepares operations (`device.py`)
stream   a queue; its operations run one at a time, in order, while the host goes on (`stream.py`)
event    a place in a stream, which the host or another stream can wait for
graph    a fixed list of kernels that is enqueued in one call (`operations.py`)
buffer   host memory that a copy can fill or read while the host is elsewhere

Streams are not ordered with each other, except by events.
"""
