"""A run as a terminal table, as Markdown and as one HTML page."""
