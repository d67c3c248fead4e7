"""Gets each run to a process that has the rights for it, and executes it there."""
