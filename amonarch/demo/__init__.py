"""What `amonarch demo` runs. It uses the public API alone, as any program would."""
