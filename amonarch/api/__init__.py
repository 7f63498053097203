"""The classes that users hold, as thin facades over the packages below."""
