"""The typed rows and headers of results that several commands share. Workers lack msgspec, so they import none."""
