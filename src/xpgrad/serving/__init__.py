"""`xg.serve`: a model behind the Open Inference Protocol. docs/serving.md is the manual.

Start at `serve.py`. A request arrives in `server.py`, is parsed by `protocol.py`, joins a batch in
`batching.py`, and runs in the process of `worker.py`.
"""
