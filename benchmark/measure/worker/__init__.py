"""The side of measuring that runs in a worker process, and imports torch.

`subjects` turns each kind of case into a `Workload`, which `timer` times. The other modules take the measurements that
go beside the time. The parent process decides what to measure, and sends a request for each step.
"""
