"""What each rank holds and is doing: asking for it, laying it out, and keeping it in view."""
