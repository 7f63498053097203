"""What workers say to each other: collectives, transfers and process groups."""
