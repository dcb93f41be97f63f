"""Reads other tools' profiles of real GPUs, and turns them into our own records.

`torch_profiler.py` and `nsight.py` each read one format into the plain `events.py`. The first has help:
`trace_json.py` copes with invalid JSON, and `processes.py` with merged files. Then `convert.py` makes the
records: `streams.py` joins work to its launch, `waits.py` finds the calls that blocked, `overheads.py` what
held them up, and `call_stacks.py` nests the host's calls.
"""
