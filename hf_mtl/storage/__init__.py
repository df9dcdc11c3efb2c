"""The files that a run saves: written atomically, versioned and checksummed."""
