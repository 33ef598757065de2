"""The timers, and the other measurements that run beside the calls."""
