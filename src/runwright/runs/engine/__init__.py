"""Gets each run to a process with its profile, and carries it out there."""
