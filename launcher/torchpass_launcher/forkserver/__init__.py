"""The agent's child that imports torch once and starts the node's workers.

The agent uses `client`, `launch` and `messages`, which never import torch. The rest runs in
the server.

The server is started with the workers' own command, `python -u train.py ...`, and serves from inside
`sitecustomize`, before the interpreter has looked at the script. A forked worker returns from there,
so Python itself runs the script: `__main__`, `sys.path`, tracebacks and the exit are the real ones.
"""
