"""Our saved form, and readers for foreign ones."""
