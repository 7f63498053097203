"""Calls that skip our dispatch hook. Torch takes longer to reach that than we take to issue."""
