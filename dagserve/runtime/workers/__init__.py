"""Ops on an executor's workers, which may be other processes or other machines."""
