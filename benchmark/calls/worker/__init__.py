"""From a call to something that runs: its operator, inputs, loop and outputs."""
