"""HTTP/1.1 for guests' requests and OpenAPI entries. It sends each write at most once."""
