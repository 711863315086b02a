"""The interface of each job. Every task has a module of the same name that implements it."""
