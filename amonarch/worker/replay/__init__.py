"""Running a recording."""
