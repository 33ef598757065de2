"""`opperf bisect`: the commit, or the environment, that made a call slower, wrong or fail.

`revisions` says what is searched, `bench` measures one revision against another, and `search` chooses which.
"""
