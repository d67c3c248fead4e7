"""A person decides whether a call goes out."""
