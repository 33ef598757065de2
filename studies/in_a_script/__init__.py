"""The cases, the judge and the user's code of the study in_a_script.py. Nothing here imports opperf."""
