"""HTTP for guest code: to the hosts that the operator allows, with secrets that it never sees."""
