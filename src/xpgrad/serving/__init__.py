"""`xg.serve`: a model behind the Open Inference Protocol. docs/serving.md is the manual.

Start at `server.py`. A request is parsed by `protocol.py`, joins a batch in `batching.py`, and runs
in the process of `worker.py`. `signature.py` finds out beforehand which shapes the model takes.
"""
