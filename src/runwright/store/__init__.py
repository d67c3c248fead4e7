"""The database: SQLite in the home, or Postgres."""
