"""Code that runs inside the jail, as the package `runwright_guest`.

It can't see the rest of runwright, so its imports are relative. With `--python`, all but the
supervisor's modules run on the user's interpreter, which may be as old as 3.9.
"""
