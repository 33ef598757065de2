"""A against B: how paired samples become a verdict, for every command that gives one."""
