"""Worker processes, seen from the parent: the pool, the fork server, and what they exchange.

The parent process plans and reports, and does not import torch. Operators run in workers, so that a crash or a hang
loses one case and no more.

    Pool (pool.py)                  finds or starts the worker for a launch and its settings
      ForkServer (processes.py)     imports torch once, and forks a fresh worker in milliseconds
        Worker (processes.py)       sends a request (requests.py), and returns the reply (messages.py)

The other end of each request is `benchmark/worker/serve.py`.
"""
