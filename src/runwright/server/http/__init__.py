"""The shared server: Streamable HTTP for many users."""
