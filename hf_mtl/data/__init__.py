"""Read files, tokenise once, stream and pack rows."""
