"""`opperf history`: the steps in a series of saved runs.

`saved_runs` reads the files, and `series` makes one series of each pass. `steps` finds where a series changes its
level, `shifts` what moves all series at once, and `breaks` where series end. `findings` puts these together.
"""
