"""The format of results, and their documents, exports and readers."""
