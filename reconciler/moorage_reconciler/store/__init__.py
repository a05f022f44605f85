"""The database, which is the truth. All SQL lives here."""
