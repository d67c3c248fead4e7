"""Code that runs inside the jail, as the package `runwright_guest`.

It can't see the rest of runwright, so its imports are relative.
"""
