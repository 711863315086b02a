"""The tasks. Each is a package with one module for each job; see `registry.py`.

This module imports none of them, so that prediction loads no training code.
"""
