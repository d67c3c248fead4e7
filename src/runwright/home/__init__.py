"""What a person does with a home as a whole: its secrets, its backup and its restore."""
