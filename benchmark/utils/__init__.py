"""The functions of MXNet's OpPerf, under their own names and with their shape of results, built on opperf."""
