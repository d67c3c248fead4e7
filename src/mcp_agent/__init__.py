"""TakeBridge's names, as thin wrappers around runwright."""
